"""The verb `new`."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold.project.pins.harness import Pin
from pinfold.project.project import Project
from pinfold.project.scaffold import create_experiment
from pinfold.workspace.result import Result


@dataclass(frozen=True, kw_only=True, repr=False)
class NewExperiment(Result):
    name: str
    path: str
    pin: Pin | None
    source: Any
    """Where uv takes the harness from, as the experiment's manifest says it."""
    notes: list[str]


def new(
    folder: str | Path, *, original: str | None = None, engine: str = "levanter"
) -> NewExperiment:
    """Make a pinned, locked experiment, from a template or as a copy of `original`."""
    path = Path(folder).resolve()
    resolution = create_experiment(path, Project.find(original) if original else None, engine)
    project, notes = resolution.project, list(resolution.notes)
    lines = [
        *notes,
        f"Made {folder}, with {len(resolution.lock.versions)} packages locked. Next:",
        f"  cd {shlex.quote(str(folder))} && uv run launch.py --scale smoke",
    ]
    return NewExperiment(
        name=project.name,
        path=str(path),
        pin=project.pin,
        source=project.setting("tool", "uv", "sources", "pinfold"),
        notes=notes,
        text="\n".join(lines),
    )
