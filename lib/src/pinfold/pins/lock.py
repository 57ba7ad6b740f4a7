"""`requirements.lock`: every package's version, markers and hashes, with no address."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from pinfold.pins.project import LOCK, canonical_name, read_text
from pinfold.spec.errors import InputError, brief
from pinfold.store.documents import digest

HEADER = "# Written by `pinfold lock`; do not edit. Format 1.\n"
_FORMAT = re.compile(r"#.* Format (\d+)\.")
_REQUESTED = re.compile(r"(?m)^# Requested: (.*)")
_EXTRA = re.compile(r"(?:\((.*)\) and )?extra == '([^']+)'")
_REQUIREMENT = re.compile(r"([\w.-]+)\s*(?:==\s*([^\s;]+)|@\s*(\S+))\s*(?:;\s*(.+))?")


@dataclass(frozen=True, order=True)
class Locked:
    name: str
    version: str
    """Or the URL, for a package that the manifest takes from one."""
    marker: str
    hashes: tuple[str, ...]

    @property
    def from_url(self) -> bool:
        return "://" in self.version

    @property
    def extra(self) -> str | None:
        """The extra that alone brings the package in."""
        match = _EXTRA.fullmatch(self.marker)
        return match[2] if match else None

    @property
    def marker_without_extra(self) -> str:
        match = _EXTRA.fullmatch(self.marker)
        return (match[1] or "") if match else self.marker

    def applies(self, extra: str = "") -> bool:
        """Whether this machine needs the package, with the given extra or with none."""
        return _evaluate(self.marker, extra) if self.marker else True

    def __str__(self) -> str:
        requirement = f"{self.name}{' @ ' if self.from_url else '=='}{self.version}"
        marker = f" ; {self.marker}" if self.marker else ""
        return " \\\n".join([requirement + marker, *(f"    --hash={h}" for h in self.hashes)])


@dataclass(frozen=True)
class Lock:
    packages: tuple[Locked, ...]
    requested: tuple[str, ...] | None = None
    """The manifest's own dependencies by name, if noted: it shows one removed without locking."""

    @classmethod
    def read(cls, folder: Path) -> "Lock":
        if not (folder / LOCK).exists():
            raise InputError(f"{folder} has no {LOCK}. Make one with `uv run pinfold lock`.")
        return cls.parse(read_text(folder / LOCK), str(folder / LOCK))

    @classmethod
    def parse(cls, text: str, origin: str) -> "Lock":
        if (stated := _FORMAT.match(text)) and stated[1] != "1":
            raise InputError(
                f"{origin} has format {stated[1]}, from a newer pinfold; this one reads format 1. "
                "Use the harness that wrote it, or a later one."
            )
        packages, held, first = [], "", 0
        for number, line in enumerate([*text.split("\n"), ""], 1):
            line = "" if line.lstrip().startswith("#") else line.strip()
            first = first if held else number
            held += " " + line.removesuffix("\\") if line else ""
            if held and not line.endswith("\\"):
                packages.append(_parse_entry(held, f"{origin}:{first}"))
                held = ""
        requested = _REQUESTED.search(text)
        return cls(tuple(sorted(packages)), tuple(requested[1].split()) if requested else None)

    @property
    def sha256(self) -> str:
        """Of what is locked, so that comments and line ends do not move a run's id."""
        return digest([[p.name, p.version, p.marker, p.hashes] for p in self.packages])

    @property
    def versions(self) -> dict[str, str]:
        """By name. A package locked at several versions has them joined by commas."""
        grouped: dict[str, set[str]] = {}
        for package in self.packages:
            grouped.setdefault(package.name, set()).add(package.version)
        return {name: ", ".join(sorted(versions)) for name, versions in grouped.items()}

    def __str__(self) -> str:
        requested = f"# Requested: {' '.join(self.requested)}\n" if self.requested else ""
        return HEADER + requested + "".join(f"{package}\n" for package in self.packages)


def _parse_entry(entry: str, where: str) -> Locked:
    requirement, *hashes = (part.strip() for part in entry.split("--hash="))
    match = _REQUIREMENT.fullmatch(requirement)
    if not match:
        raise InputError(
            f"{where}: {brief(requirement)} is not a locked package. Restore the file with git, "
            "or write it again with `uv run pinfold lock`."
        )
    name, version, url, marker = match.groups()
    return Locked(canonical_name(name), version or url, marker or "", tuple(sorted(hashes)))


@functools.cache
def _evaluate(marker: str, extra: str) -> bool:
    from packaging.markers import Marker

    try:
        return bool(Marker(marker).evaluate({"extra": extra}))
    except ValueError:
        raise InputError(
            f"{LOCK} has a broken marker, {brief(marker)}. Run `uv run pinfold lock`."
        ) from None
