"""Making sure that what `uv run` installed came from files with locked hashes.

uv checks a download only against the hash that the index gives. So it installs a file that the
index has replaced, or has added to a locked version, and it checks nothing behind an index with no
hashes or in a folder of wheels. Whatever is in doubt is installed once more, by our own hashes.
"""

import contextlib
import csv
import functools
import importlib.util
import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from pinfold.machine import distributions_in
from pinfold.project.locks.lock import Lock, Locked
from pinfold.project.packages.index import file_name
from pinfold.project.packages.installing import install
from pinfold.project.packages.platforms import HERE
from pinfold.project.project import LOCK, Project, parse_toml, read_text
from pinfold.spec.errors import InputError
from pinfold.store.documents import Document
from pinfold.store.location import Location

_VERIFIED = "pinfold-verified.json"
_log = logging.getLogger(__name__)


class ProjectEnvironment:
    """The environment that `uv run` keeps for a project."""

    def __init__(self, project: Project, lock: Lock) -> None:
        self._folder = folder = project.folder
        self._built = set(project.setting("tool", "pinfold", "built-wheels") or [])
        self._lock = lock
        self.path = (folder / os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")).resolve()
        self._packages = self.path / "lib/python{}.{}/site-packages".format(*sys.version_info)

    @property
    def is_in_use(self) -> bool:
        """Whether this process runs in the environment, which alone needs verifying.

        Any other environment was installed by hash, or is the responsibility of whoever made it.
        """
        return str(self._packages) in map(os.path.realpath, sys.path)

    def lacks(self, packages: Sequence[Locked]) -> list[Locked]:
        installed = {package.pin for package in self._installed()}
        return [p for p in packages if p.pin not in installed and not p.from_url]

    def add(self, packages: Sequence[Locked], links: Sequence[str] = ()) -> str | None:
        """Install packages that uv's resolution leaves out. Return why that failed, if it did."""
        with self._alone():
            if not (missing := self.lacks(packages)):
                return None
            why = install(self._folder, self.path, missing, links, self._indexes())
            self._note([] if why else missing)
        return why

    def verify(self) -> bool:
        """Reinstall doubtful packages by hash, and return whether there were any.

        If so, this process may already have imported a package that has been replaced.
        """
        if not self._unverified():
            return False
        with self._alone():
            unverified, derived = self._unverified(), self._derived()
            records = self._installed()
            doubtful = [p for p in unverified if not self._is_vouched_for(p, records[p], derived)]
            if doubtful:
                _log.info("Installing %d package(s) again, by their locked hashes", len(doubtful))
            for package in doubtful:
                _drop_bytecode(records[package])
            failures = self._reinstall(doubtful, derived) if doubtful else {}
            self._note([package for package in unverified if package not in failures])
        if failures:
            raise InputError(
                f"No file could be had with a hash that {self._folder / LOCK} names, for:\n"
                + "".join(f"  {package.pin}: {why}\n" for package, why in failures.items())
                + "Use an index that has the locked files, or bring them with `pinfold packages "
                "pull`. To take the index's files instead, and so new ids, run `pinfold lock "
                "--upgrade-package NAME`."
            )
        return bool(doubtful)

    def _reinstall(self, packages: list[Locked], derived: Document) -> dict[Locked, str]:
        indexes = self._indexes()
        reinstall = functools.partial(install, self._folder, self.path, reinstall=True)
        if not reinstall(packages, indexes=indexes):
            return {}
        # Retry singly to name the failures. If the index gives no hashes, try each file.
        failures = {}
        for package in packages:
            why = reinstall([package], indexes=indexes)
            urls = [file["url"] for file in _suitable(package, derived) if "url" in file]
            tries = (reinstall([package], [url], None) for url in urls)
            if why and all(tries):
                failures[package] = why
        return failures

    def _is_vouched_for(self, package: Locked, record: Path, derived: Document) -> bool:
        """Return whether uv installed it from the current `uv.lock`, with only locked files."""
        files = _suitable(package, derived)
        if any(file_name(file.get("path", "")) in self._built for file in files):
            return True  # `pinfold archive` built this wheel, so the lock has no hash of it.
        hashes = {file.get("hash") for file in files}
        if not hashes or not hashes <= set(package.hashes):
            return False
        return record.stat().st_mtime_ns >= (self._folder / "uv.lock").stat().st_mtime_ns

    def _derived(self) -> Document:
        """Return the entries of `uv.lock`, by `name==version`."""
        file = self._folder / "uv.lock"
        entries = parse_toml(read_text(file), file).get("package", []) if file.exists() else []
        return {f"{entry['name']}=={entry.get('version')}": entry for entry in entries}

    def _indexes(self) -> list[str]:
        """Return the indexes in `uv.lock`, the only trace of any given on uv's command line."""
        sources = (entry["source"].get("registry", "") for entry in self._derived().values())
        return sorted({url for url in sources if url.startswith(("http://", "https://"))})

    def _installed(self) -> dict[Locked, Path]:
        """Return the installed locked packages, each with the path of its RECORD file."""
        records = {
            f"{package}=={version}": self._packages / name / "RECORD"
            for package, version, name in distributions_in(self._packages)
        }
        return {p: records[p.pin] for p in self._lock.packages if p.pin in records and p.hashes}

    def _stamps(self) -> dict[Locked, str]:
        """Return a stamp for each package that changes with a reinstall or new locked hashes."""
        return {
            package: f"{record.stat().st_mtime_ns} {' '.join(h[7:19] for h in package.hashes)}"
            for package, record in self._installed().items()
        }

    def _noted(self) -> dict[str, str]:
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads((self.path / _VERIFIED).read_bytes()))
        return {}

    def _unverified(self) -> list[Locked]:
        noted = self._noted()
        # One package may have an entry for each of several extras or platforms.
        stamps = {p.pin: (p, s) for p, s in self._stamps().items() if p.applies(p.extra or "")}
        return [package for pin, (package, stamp) in stamps.items() if noted.get(pin) != stamp]

    def _note(self, verified: Sequence[Locked]) -> None:
        stamps = self._stamps()
        noted = self._noted() | {package.pin: stamps[package] for package in verified}
        with contextlib.suppress(OSError):  # A read-only environment is verified at each launch.
            Location.parse(self.path / _VERIFIED).write(json.dumps(noted).encode())

    def _alone(self) -> contextlib.AbstractContextManager[object]:
        import filelock

        if not os.access(self.path, os.W_OK):
            return contextlib.nullcontext()
        return filelock.FileLock(self.path / f"{_VERIFIED}.lock")


def _suitable(package: Locked, derived: Document) -> list[Document]:
    """Return the files in `uv.lock` from which uv may have installed the package here."""
    entry = derived.get(package.pin, {})
    wheels = {
        file_name(wheel.get("url") or wheel.get("path", "")): wheel
        for wheel in entry.get("wheels", [])
    }
    sources = [entry["sdist"]] if "sdist" in entry else []
    return [wheels[name] for name in HERE.suitable(wheels)] or sources


def _drop_bytecode(record: Path) -> None:
    """Delete a package's bytecode, which Python reuses if a file's size and second match."""
    for name, *_ in filter(None, csv.reader(record.read_text("utf-8").splitlines())):
        if name.endswith(".py"):
            Path(importlib.util.cache_from_source(record.parents[1] / name)).unlink(missing_ok=True)
