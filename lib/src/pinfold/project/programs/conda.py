"""A locked tool's files: getting them from a package cache or a channel, and installing them."""

import functools
import json
import logging
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold.project.locks.entries import LockedTool
from pinfold.project.locks.lock import RATTLER, Lock
from pinfold.project.locks.manifest import wheels_folder
from pinfold.project.packages import index
from pinfold.project.packages.cache import PackageCache, file_hash, write_checked
from pinfold.project.packages.installing import environment_with
from pinfold.project.packages.platforms import HERE
from pinfold.spec.errors import PinfoldError
from pinfold.store.documents import digest
from pinfold.store.leases import exclusive, lease
from pinfold.store.location import Location

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CondaFile:
    path: str
    """The file's place as a lock writes it: `CHANNEL/SUBDIR/NAME`."""
    hash: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def files_of(tool: LockedTool, platform: str) -> list[CondaFile]:
    return [CondaFile(*entry) for entry in tool["files"].get(platform, {}).items()]


def tools_in(lock: Lock) -> Iterator[tuple[str, LockedTool]]:
    """Yield every conda package that a lock names, the Pythons of its environments included."""
    yield from lock.entries.get("tools", {}).items()
    for name, environment in lock.entries.get("environments", {}).items():
        if environment["python"]:
            yield f"the Python of {name}", environment["python"]


@dataclass(frozen=True)
class Conda:
    """Access to conda packages, through the py-rattler that a lock fixes."""

    lock: Lock
    caches: Sequence[PackageCache]
    near: Path
    """The experiment, or a folder of the monorepo, whose pulled files may be used."""
    uv_settings: str = ""

    def call(self, function: str, *arguments: object) -> Any:
        script = Path(__file__).with_name("rattler_calls.py")
        request = json.dumps([function, *arguments])
        command = [str(self._python), "-I", str(script)]
        done = subprocess.run(command, input=request, capture_output=True, text=True, check=False)
        answer = json.loads(done.stdout or "{}")
        if "value" not in answer:
            why = answer.get("error") or done.stderr.strip().rpartition("\n")[2]
            raise PinfoldError(f"py-rattler failed: {' '.join(why.split())}")
        return answer["value"]

    def fetch(self, file: CondaFile) -> Path:
        """Return a local copy of a file, with its locked hash. The channel is asked last."""
        kept = Path(PackageCache.on_this_machine().place(file.name, file.hash).location.path)
        lease(kept.parent)
        for path in (kept, wheels_folder(self.near) / file.name):
            if path.exists() and file_hash(path) == file.hash:
                return path
        for cache in self.caches:
            if (cached := cache.place(file.name, file.hash)).location.exists():
                cached.copy_to(kept)
                return kept
        try:
            self.download(file, kept)
        except PinfoldError as error:
            raise PinfoldError(
                f"{str(error).rstrip('.')}. It is in no package cache either. Where it can be had, "
                "add it to one with `pinfold packages push`."
            ) from None
        return kept

    def download(self, file: CondaFile, target: Path) -> None:
        channel, subdir, name = file.path.rsplit("/", 2)
        address = self.call("addresses", [channel])[channel]
        listed = index.Listed(name, f"{address}/{subdir}/{name}", file.hash)
        write = functools.partial(index.download, listed)
        write_checked(write, target, file.hash, "Its channel has another file.")

    def prefix_of(self, name: str, tool: LockedTool) -> Path:
        """Return the folder in which a tool is installed, and install it on first use."""
        if not (files := files_of(tool, HERE.name)):
            raise PinfoldError(missing_platform(name, tool, HERE.name))
        with exclusive("programs", digest(sorted(file.hash for file in files))[:32]) as folder:
            # It is installed in place, because conda packages have their prefix written into them.
            if not (folder / "ready").exists():
                _log.info("Installing %s %s", name, tool["version"])
                Location.parse(folder).remove()
                paths = [str(self.fetch(file)) for file in files]
                self.call("install", paths, str(folder / "env"), str(folder / "unpacked"))
                shutil.rmtree(folder / "unpacked", ignore_errors=True)
                (folder / "ready").touch()
        return folder / "env"

    @functools.cached_property
    def _python(self) -> Path:
        rattler = [package for package in self.lock.packages if package.name == RATTLER]
        return environment_with(rattler[:1], self.caches, self.near, self.uv_settings)


def missing_platform(name: str, tool: LockedTool, platform: str) -> str:
    return (
        f"{name} {tool['version']} is locked for {', '.join(tool['files'])}, and not for "
        f"{platform}. Run it there, or lock a version that the channels have for {platform}."
    )
