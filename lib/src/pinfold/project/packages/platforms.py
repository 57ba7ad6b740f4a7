"""The platforms that a lock covers, and the wheels that suit each."""

import dataclasses
import functools
import platform
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from pinfold.project.locks.lock import Locked


@dataclass(frozen=True)
class Platform:
    system: str
    machine: str
    target: str | None = None
    """The value for uv's `--python-platform`, or None for this machine."""
    python: str | None = None
    """The version of Python, as `3.11`, or None for this process's."""

    @property
    def name(self) -> str:
        return f"{'macos' if self.system == 'darwin' else self.system}-{self.machine}"

    @property
    def marker(self) -> str:
        return f"sys_platform == '{self.system}' and platform_machine == '{self.machine}'"

    def needs(self, package: Locked, extra: str = "") -> bool:
        return package.applies(extra, (self.system, self.machine))

    def choose(self, names: Iterable[str]) -> list[str]:
        """Choose among one package's files: the wheels to install, or else its source archive.

        This machine takes its best wheel. A named platform takes all that suit it, since its
        machines differ in their C library or their version of macOS.
        """
        names = sorted(names)
        wheels = self.suitable(names)
        sources = [name for name in names if not name.endswith(".whl")]
        return (wheels if self.target else wheels[:1]) or sources[:1]

    def suitable(self, names: Iterable[str]) -> list[str]:
        """Return the wheels that can be installed, the best first."""
        ranks = {name: self._rank(name) for name in names if name.endswith(".whl")}
        return [name for _, name in sorted((r, n) for n, r in ranks.items() if r is not None)]

    def _rank(self, wheel: str) -> int | None:
        from packaging.tags import parse_tag

        tags = parse_tag("-".join(wheel.removesuffix(".whl").split("-")[-3:]))
        ranks = _ranks(self.python)
        if self.target is None:
            return min((ranks[str(tag)] for tag in tags if str(tag) in ranks), default=None)
        systems = "macosx_.*_(arm64|universal2)" if self.system == "darwin" else None
        pattern = f"any|{systems or f'(many)?linux.*_{self.machine}'}"
        pythons = {tag.rpartition("-")[0] for tag in ranks}
        fits = any(
            f"{tag.interpreter}-{tag.abi}" in pythons and re.fullmatch(pattern, tag.platform)
            for tag in tags
        )
        return 0 if fits else None


HERE = Platform(sys.platform, platform.machine())
PLATFORMS = {
    "linux-x86_64": Platform("linux", "x86_64", "x86_64-manylinux_2_40"),
    "linux-aarch64": Platform("linux", "aarch64", "aarch64-manylinux_2_40"),
    "macos-arm64": Platform("darwin", "arm64", "aarch64-apple-darwin"),
}


def platforms_with(python: str | None) -> dict[str, Platform]:
    return {name: dataclasses.replace(each, python=python) for name, each in PLATFORMS.items()}


@functools.cache
def _ranks(python: str | None) -> dict[str, int]:
    from packaging.tags import compatible_tags, cpython_tags, sys_tags

    if python:
        version, name = tuple(map(int, python.split("."))), f"cp{python.replace('.', '')}"
        tags = [*cpython_tags(version, [name]), *compatible_tags(version, name)]
    else:
        tags = list(sys_tags())
    return {str(tag): rank for rank, tag in enumerate(tags)}
