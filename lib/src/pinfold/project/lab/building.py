"""Building a wheel of a lab package, at its pin or from other source."""

import hashlib
import io
import platform
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.machine import canonical_name
from pinfold.project.lab.pinning import cached_stand_in
from pinfold.project.lab.wheels import PIN_FILE, SOURCE_FILE, Wheel
from pinfold.project.locks.entries import LabPin
from pinfold.project.locks.lock import Lock
from pinfold.project.packages.cache import PackageCache, links_page
from pinfold.project.packages.installing import cached_links, pulled_links
from pinfold.project.packages.platforms import HERE
from pinfold.store.documents import digest
from pinfold.store.leases import cached_folder
from pinfold.tools import uv, uv_or_fail


@dataclass(frozen=True)
class WheelBuilder:
    """A builder of lab packages, which uses the locked versions of their build requirements."""

    lock: Lock
    caches: Sequence[PackageCache]
    near: Path
    """The experiment, or a folder of the monorepo, whose pulled wheels may be used."""
    python: str = sys.executable

    def at_pin(self, name: str) -> Path:
        pin: LabPin = self.lock.entries["lab"][name]
        stand_in = cached_stand_in(self.near, name, pin["build"])
        settings = [f"-C{key}={value}" for key, value in pin.items() if key != "build"]
        return self._build(name, settings, lambda _: [str(stand_in), *settings])

    def from_source(self, name: str, source: bytes) -> Path:
        def unpack(scratch: Path) -> list[str]:
            with tarfile.open(fileobj=io.BytesIO(source)) as archive:
                archive.extractall(scratch / name, filter="data")
            return [name]

        return self._build(name, [hashlib.sha256(source).hexdigest()], unpack)

    def for_this_machine(self, wheel: Wheel) -> Wheel:
        """Return a wheel as it is, or built again if it was compiled for another platform."""
        if HERE.suitable([wheel.name]):
            return wheel
        kept = {name: wheel.metadata(name) or b"" for name in (PIN_FILE, SOURCE_FILE)}
        built = self.from_source(canonical_name(wheel.name.partition("-")[0]), kept[SOURCE_FILE])
        return Wheel.read(built.read_bytes()).with_metadata(kept)

    def _build(self, name: str, key: Iterable[str], prepare: Callable[[Path], list[str]]) -> Path:
        versions = self.lock.entries["lab"][name]["build"]

        def build(folder: Path) -> None:
            packages = [package for package in self.lock.packages if package.pin in versions]
            links = [*cached_links(packages, self.caches), *pulled_links(self.near)]
            with tempfile.TemporaryDirectory(prefix="pinfold-") as temporary:
                scratch = Path(temporary)
                (scratch / "links.html").write_bytes(links_page(links))
                (scratch / "versions.txt").write_text("\n".join(versions))
                command = ["build", "--wheel", "--python", self.python, f"--out-dir={folder}"]
                command += ["-flinks.html", "--build-constraints=versions.txt", *prepare(scratch)]
                if uv(scratch, *command, "--no-index").returncode:
                    uv_or_fail(scratch, f"build {name}", *command)

        machine = [self.python, sys.platform, platform.machine()]
        folder = cached_folder("lab", digest([*key, versions, machine])[:32], build)
        return next(folder.glob("*.whl"))
