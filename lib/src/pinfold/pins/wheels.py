"""The files of an experiment's locked packages for this machine, checked against the lock."""

import concurrent.futures
import hashlib
import shutil
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from packaging import tags
from packaging.utils import parse_wheel_filename

from pinfold.pins.lock import Lock, Locked
from pinfold.pins.project import Project, parse_toml, read_text
from pinfold.pins.tools import uv_or_fail
from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.store.cache import cache_folder, note_use
from pinfold.store.location import Location

_PARALLEL_DOWNLOADS = 8
_TIMEOUT_SECONDS = 300


def locked_wheels(project: Project, extra: str) -> list[Path]:
    """uv has no command that saves wheels, so they come from the addresses in its `uv.lock`."""
    derived = project.folder / "uv.lock"
    entries = parse_toml(read_text(derived), derived)["package"]
    by_version = {(entry["name"], entry.get("version")): entry for entry in entries}
    ranks = {tag: rank for rank, tag in enumerate(tags.sys_tags())}
    packages = {p.name: p for p in Lock.read(project.folder).packages if p.applies(extra)}

    def fetch(package: Locked) -> Path:
        entry = by_version.get((package.name, package.version), {})
        fitting = [
            (min(ranks[tag] for tag in found), wheel["url"])
            for wheel in entry.get("wheels", [])
            if "url" in wheel
            and (found := parse_wheel_filename(_name(wheel["url"]))[3] & ranks.keys())
        ]
        url = min(fitting)[1] if fitting else entry.get("sdist", {}).get("url")
        if not url:
            raise PinfoldError(f"{package.name} has no file on an index, so it cannot be archived.")
        return _cached(package, url)

    with concurrent.futures.ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        return list(pool.map(fetch, packages.values()))


def _cached(package: Locked, url: str) -> Path:
    import filelock

    key = hashlib.sha256(f"{_name(url)} {package.hashes}".encode()).hexdigest()[:32]
    folder = cache_folder("wheels") / key
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            with Location.parse(folder).building() as partial:
                file = _download(package, url, partial / _name(url))
                if file.suffix != ".whl":
                    uv_or_fail(
                        partial, f"build {package.name}", "build", "--wheel", "-o.", file.name
                    )
    note_use(folder)
    return next(folder.glob("*.whl"))


def _download(package: Locked, url: str, file: Path) -> Path:
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as body, file.open("wb") as out:
            shutil.copyfileobj(body, out)
    except OSError as error:
        raise PinfoldError(f"Could not download {file.name}: {describe_error(error)}") from error
    with file.open("rb") as saved:
        if f"sha256:{hashlib.file_digest(saved, 'sha256').hexdigest()}" not in package.hashes:
            raise PinfoldError(f"{file.name}, as downloaded, does not have a hash that is locked.")
    return file


def _name(url: Any) -> str:
    return urllib.parse.unquote(urllib.parse.urlparse(str(url)).path.rpartition("/")[2])
