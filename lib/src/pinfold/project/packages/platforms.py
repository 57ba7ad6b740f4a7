"""The platforms that a lock covers, and the wheels that suit each."""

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
        if self.target is None:
            return min((_ranks()[str(tag)] for tag in tags if str(tag) in _ranks()), default=None)
        systems = "macosx_.*_(arm64|universal2)" if self.system == "darwin" else None
        pattern = f"any|{systems or f'(many)?linux.*_{self.machine}'}"
        pythons = {tag.rpartition("-")[0] for tag in _ranks()}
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


@functools.cache
def _ranks() -> dict[str, int]:
    from packaging.tags import sys_tags

    return {str(tag): rank for rank, tag in enumerate(sys_tags())}
