"""`requirements.lock`: every package's version, markers and hashes, with no index URL."""

import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import msgspec

from pinfold.machine import canonical_name
from pinfold.project.locks.entries import Entries
from pinfold.project.project import ACCELERATORS, LOCK, read_text
from pinfold.spec.errors import InputError, brief
from pinfold.store.documents import digest

RATTLER = "py-rattler"
"""The package that solves and installs conda packages."""
HEADER = "# Written by `pinfold lock`; do not edit. Format 1.\n"
GROUP_PREFIX = "group-"
"""A dependency group is marked as the extra `group-NAME`, which every harness can read."""
_FORMAT = re.compile(r"#.* Format (\d+)\.")
_REQUESTED = re.compile(r"(?m)^# Requested: (.*)")
_NEEDS = re.compile(r"(?m)^# ([\w.-]+) needs:(.*)")
_ENTRIES = re.compile(r"(?m)^#\|(.*)")
_EXTRA = re.compile(r"(?:\((.*)\) and )?extra == '([^']+)'")
_REQUIREMENT = re.compile(r"([\w.-]+)\s*(?:==\s*([^\s;]+)|@\s*(\S+))\s*(?:;\s*(.+))?")


@dataclass(frozen=True, order=True)
class Locked:
    name: str
    version: str
    """The version, or the URL of a package that the manifest takes from a URL."""
    marker: str
    hashes: tuple[str, ...]

    @property
    def pin(self) -> str:
        return f"{self.name}=={self.version}"

    @property
    def from_url(self) -> bool:
        return "://" in self.version

    @property
    def commit(self) -> str | None:
        """The commit of a package from a git repository."""
        match = re.search(r"^git\+.*@([0-9a-f]{40})", self.version)
        return match and match[1]

    @property
    def extra(self) -> str | None:
        """The extra that alone brings the package in."""
        match = _EXTRA.fullmatch(self.marker)
        return match[2] if match else None

    @property
    def marker_without_extra(self) -> str:
        match = _EXTRA.fullmatch(self.marker)
        return (match[1] or "") if match else self.marker

    def applies(self, extra: str = "", platform: tuple[str, str] | None = None) -> bool:
        """Return whether the package is needed, with the given extra or with none.

        `platform` is a `sys_platform` and a `platform_machine`; by default, this machine's.
        """
        return _evaluate(self.marker, extra, platform) if self.marker else True

    def for_extra(self, extra: str) -> "Locked":
        """Return this entry, marked as belonging to an extra.

        Installers read that marker as false, so installing the lock file directly skips all extras.
        """
        condition = f"({self.marker}) and " if self.marker else ""
        return dataclasses.replace(self, marker=f"{condition}extra == '{extra}'")

    def __str__(self) -> str:
        requirement = f"{self.name}{' @ ' if self.from_url else '=='}{self.version}"
        marker = f" ; {self.marker}" if self.marker else ""
        return " \\\n".join([requirement + marker, *(f"    --hash={h}" for h in self.hashes)])


BUILDER = Locked(
    "flit-core",
    "4.2.0",
    "",
    (
        "sha256:2bee22dc8ba89c2e35b4e1ad575e596aac945c85672dd8f3cad21b629036e044",
        "sha256:84e4e4d8fdd45ba2613800a3ebc6834de26d47ec9746efc3719f94181137b460",
    ),
)
"""The build back end of every harness. It is in no lock, and so in no id."""


@dataclass(frozen=True)
class Lock:
    packages: tuple[Locked, ...]
    requested: tuple[str, ...] | None = None
    """The names of the manifest's direct dependencies, if recorded, to detect a later removal."""
    needs: Mapping[str, tuple[str, ...]] | None = None
    """Each package's direct dependencies on any platform, if recorded.

    They are written as comments, so that installers and older harnesses can read the same file.
    """
    entries: Entries = dataclasses.field(default_factory=Entries)
    """The lab's packages, the tools, the second environments and the published results."""
    folder: Path | None = dataclasses.field(default=None, compare=False)
    """The project that the lock was read from, whose settings say where packages come from."""

    @classmethod
    def read(cls, folder: Path) -> "Lock":
        if not (folder / LOCK).exists():
            raise InputError(f"{folder} has no {LOCK}. Make one with `uv run pinfold lock`.")
        lock = cls.parse(read_text(folder / LOCK), str(folder / LOCK))
        return dataclasses.replace(lock, folder=folder)

    @classmethod
    def parse(cls, text: str, origin: str) -> "Lock":
        if (stated := _FORMAT.match(text)) and stated[1] != "1":
            raise InputError(
                f"{origin} has format {stated[1]}, from a newer pinfold; this one reads format 1. "
                "Use the harness that wrote it, or a later one."
            )
        packages, entry, first = [], "", 0
        for number, line in enumerate([*text.split("\n"), ""], 1):
            line = "" if line.lstrip().startswith("#") else line.strip()
            first = first if entry else number
            entry += " " + line.removesuffix("\\") if line else ""
            if entry and not line.endswith("\\"):
                packages.append(_parse_entry(entry, f"{origin}:{first}"))
                entry = ""
        requested = _REQUESTED.search(text)
        needs = {name: tuple(needed.split()) for name, needed in _NEEDS.findall(text)}
        names = tuple(requested[1].split()) if requested else None
        return cls(tuple(sorted(packages)), names, needs or None, _parse_entries(text, origin))

    @property
    def sha256(self) -> str:
        """The hash of the locked packages, which ignores the file's comments and line ends."""
        return digest([[p.name, p.version, p.marker, p.hashes] for p in self.packages])

    @functools.cached_property
    def versions(self) -> Mapping[str, str]:
        """Each package's version, by name. Several versions are joined by commas."""
        grouped: dict[str, set[str]] = {}
        for package in self.packages:
            grouped.setdefault(package.name, set()).add(package.version)
        return {name: ", ".join(sorted(versions)) for name, versions in grouped.items()}

    @property
    def install_options(self) -> list[str]:
        """The options with which uv installs this lock.

        uv has no hash for a package from a git URL, and checks hashes for all packages or for none.
        """
        has_urls = any(package.from_url for package in self.packages)
        return ["--no-deps"] if has_urls else ["--no-deps", "--require-hashes"]

    def with_all_they_need(self, names: Iterable[str]) -> set[str]:
        """Return these packages and all their direct and indirect dependencies.

        If the lock does not record the dependencies of one of them, return every package. An
        accelerator's entry is exempt, as it may have been kept unresolved from an older lock.
        Whatever it alone needs belongs to that accelerator too, and is requested with it.
        """
        locked = {package.name for package in self.packages}
        needs = {p.name: () for p in self.packages if p.extra in ACCELERATORS} | {
            **(self.needs or {})
        }
        reached: set[str] = set()
        waiting = [name for name in names if name in locked]
        if not self.needs:
            return locked
        while waiting:
            if (name := waiting.pop()) not in needs:
                return locked
            reached.add(name)
            waiting += [dependency for dependency in needs[name] if dependency in locked - reached]
        return reached

    def tool_providing(self, name: str) -> str | None:
        """Return the locked conda package that has this name, or else a program of this name."""
        tools = self.entries.get("tools", {})
        having = (package for package, tool in tools.items() if name in tool["programs"])
        return name if name in tools else next(having, None)

    def installers(self, lab_packages: Iterable[str]) -> tuple[Locked, ...]:
        """Return the packages that install tools, and those that build these lab packages."""
        builders = {pin for name in lab_packages for pin in self.entries["lab"][name]["build"]}
        return tuple(p for p in self.packages if p.name == RATTLER or p.pin in builders)

    def needed_here(self, extra: str = "") -> list[Locked]:
        return list({p.name: p for p in self.packages if p.applies(extra)}.values())

    def __str__(self) -> str:
        requested = f"# Requested: {' '.join(self.requested)}\n" if self.requested else ""
        needs = [
            " ".join([f"# {n} needs:", *needed]) for n, needed in sorted((self.needs or {}).items())
        ]
        entries = json.dumps(self.entries, indent=1).split("\n") if self.entries else []
        lines = [*self.packages, *needs, *(f"#| {line}" for line in entries)]
        return HEADER + requested + "".join(f"{line}\n" for line in lines)


def _parse_entries(text: str, origin: str) -> Entries:
    try:
        entries = json.loads("".join(_ENTRIES.findall(text)) or "{}")
        if entries:
            msgspec.convert(entries, Entries)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{origin} is damaged in its lines that start with #| ({error}). Restore it with git."
        ) from None
    return cast(Entries, entries)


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
def _evaluate(marker: str, extra: str, platform: tuple[str, str] | None) -> bool:
    from packaging.markers import Marker

    values = {"extra": extra}
    if platform:
        values |= {"sys_platform": platform[0], "platform_machine": platform[1]}
    try:
        return bool(Marker(marker).evaluate(values))
    except ValueError:
        raise InputError(
            f"{LOCK} has a broken marker, {brief(marker)}. Run `uv run pinfold lock`."
        ) from None
