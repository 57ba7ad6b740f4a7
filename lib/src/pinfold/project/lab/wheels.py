"""Wheels of the packages that no index has: the lab's own, and those from git."""

import base64
import csv
import functools
import hashlib
import io
import json
import re
import tarfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pinfold.machine import canonical_name
from pinfold.spec.errors import InputError
from pinfold.store.records import Harness

if TYPE_CHECKING:
    from importlib.metadata import Distribution

PIN_FILE, SOURCE_FILE = "pinfold-pin.json", "pinfold-source.tar"
"""The files that `shared/pin/package.py` adds to a wheel's metadata. A pure wheel has no source."""
_OF_THE_INSTALL = (
    "RECORD",
    "INSTALLER",
    "REQUESTED",
    "direct_url.json",
    "uv_cache.json",
    "uv_build.json",
)


@dataclass(frozen=True)
class Wheel:
    """A wheel's content."""

    files: dict[str, bytes]
    """Each file but RECORD, by its path in the wheel."""

    @classmethod
    def read(cls, content: bytes) -> "Wheel":
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            names = [n for n in archive.namelist() if not n.endswith(("/", ".dist-info/RECORD"))]
            return cls({name: archive.read(name) for name in sorted(names)})

    @classmethod
    def of_installed(cls, distribution: "Distribution") -> "Wheel":
        """Return the wheel that a package was installed from. Raise if a file has been edited."""
        files, rows = {}, csv.reader((distribution.read_text("RECORD") or "").splitlines())
        scripts = {point.name for point in distribution.entry_points}
        stem = f"{distribution.name.replace('-', '_')}-{distribution.version}"
        for path, recorded, _ in sorted(filter(None, rows)):
            folder, _, name = path.rpartition("/")
            is_of_install = folder.endswith(".dist-info") and name in _OF_THE_INSTALL
            if is_of_install or not recorded or (folder.endswith("../bin") and name in scripts):
                continue
            file = Path(str(distribution.locate_file(path)))
            if not file.is_file() or _record_hash(content := file.read_bytes()) != recorded:
                raise InputError(
                    f"The installed {distribution.name} has been edited: {path}. Restore it with "
                    f"`uv cache clean && uv sync --reinstall-package {distribution.name}`."
                )
            files[path.replace("../../../", f"{stem}.data/data/")] = content
        return cls(files)

    @property
    def metadata_folder(self) -> str:
        return next(top for path in self.files if (top := path.split("/")[0]).endswith("-info"))

    def metadata(self, name: str) -> bytes | None:
        return self.files.get(f"{self.metadata_folder}/{name}")

    def with_metadata(self, added: Mapping[str, bytes]) -> "Wheel":
        return Wheel(self.files | {f"{self.metadata_folder}/{n}": c for n, c in added.items()})

    @property
    def name(self) -> str:
        lines = (self.metadata("WHEEL") or b"").decode().splitlines()
        tags = [line.split()[1].split("-") for line in lines if line.startswith("Tag:")]
        parts = (".".join(dict.fromkeys(column)) for column in zip(*tags, strict=True))
        return "-".join([self.metadata_folder.removesuffix(".dist-info"), *parts]) + ".whl"

    @property
    def requirements(self) -> list[str]:
        """The names of the package's dependencies."""
        stated = re.findall(rb"(?m)^Requires-Dist: *([\w.-]+)", self.metadata("METADATA") or b"")
        return [canonical_name(name.decode()) for name in stated]

    @property
    def pin(self) -> dict[str, str | None]:
        """The `path`, `rev` and `tree` that it was built from. A working copy has no `rev`."""
        return dict(json.loads(self.metadata(PIN_FILE) or b"{}"))

    @property
    def origin(self) -> Harness:
        """The pin as a record gives it. A working copy has its files' hash as its tree."""
        return {"rev": self.pin["rev"], "tree": str(self.pin["tree"]), "dirty": not self.pin["rev"]}

    @functools.cached_property
    def zipped(self) -> bytes:
        """The wheel's bytes, which depend on its files alone."""
        record_path, record = f"{self.metadata_folder}/RECORD", io.StringIO()
        rows = [(path, _record_hash(content), len(content)) for path, content in self.files.items()]
        csv.writer(record, lineterminator="\n").writerows([*rows, (record_path, "", "")])
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for path, content in (self.files | {record_path: record.getvalue().encode()}).items():
                info = zipfile.ZipInfo(path)
                info.external_attr = (0o755 if is_program(content) else 0o644) << 16
                archive.writestr(info, content, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()


def is_program(content: bytes) -> bool:
    """Return whether a file starts as a script, or as machine code for Linux or macOS."""
    return content.startswith((b"#!", b"\x7fELF", b"\xcf\xfa\xed\xfe"))


def _record_hash(content: bytes) -> str:
    encoded = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
    return f"sha256={encoded.decode().strip('=')}"


def packed(files: Mapping[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for path, content in files.items():
            info = tarfile.TarInfo(path)
            info.size, info.mode = len(content), 0o755 if is_program(content) else 0o644
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def unpacked(source: bytes) -> dict[str, bytes]:
    with tarfile.open(fileobj=io.BytesIO(source)) as archive:
        streams = {member.name: archive.extractfile(member) for member in archive.getmembers()}
        return {path.removeprefix("./"): file.read() for path, file in streams.items() if file}
