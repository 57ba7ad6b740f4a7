"""The verb `archive`."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from pinfold.project.archive import write_archive
from pinfold.project.packages.cache import PackageCache
from pinfold.project.project import Project
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.field_types import FieldType, NonNegative
from pinfold.workspace.result import Result


@dataclass(frozen=True, kw_only=True, repr=False)
class Archive(Result):
    path: str
    bytes: int
    experiment: str
    folder: str
    """The experiment's folder within the archive."""
    pin: dict[str, str] | None
    platform: str
    python: str
    extra: str | None
    ids: dict[str, dict[str, str]]
    """The id of each node, by scale and name."""
    left_out: dict[str, str]
    """The reason why each omitted path of data or of a model is not in the archive."""


def archive(
    experiment: str = ".",
    *,
    output: Path | None = None,
    max_data_mib: float = 256,
    extra: str = "",
    packages: str | None = None,
) -> Archive:
    """Write one tar file with which an experiment trains with no network and no git history."""
    project = Project.find(experiment)
    budget = int(FieldType.of(NonNegative).check(max_data_mib, "--max-data") * 2**20)
    extras = project.setting("project", "optional-dependencies") or {}
    if extra and extra not in extras:
        raise InputError(f"There is no extra {extra!r}. {list_choices(extra, extras)}")
    file = Path(output or f"{project.name}.tar").absolute()
    if file.exists() or not file.parent.is_dir():
        why = "exists already" if file.exists() else "is in a folder that does not exist"
        raise InputError(f"{file} {why}. Choose another with --output.")
    cache = PackageCache.in_store(packages) if packages else None
    summary = write_archive(project, file, budget, extra, cache)
    size = file.stat().st_size
    lines = [
        f"Wrote {file}: {size / 2**20:,.0f} MiB, for {summary['platform']}.",
        *(f"Left out {path}: {why}." for path, why in summary["left_out"].items()),
        f"To run it: tar -xf {shlex.quote(file.name)} && cd {shlex.quote(summary['folder'])} "
        "&& uv run launch.py",
    ]
    return Archive(path=str(file), bytes=size, text="\n".join(lines), **summary)
