"""Make a pinned, locked experiment that trains at once.

In the monorepo it pins the current lib/. Elsewhere it pins the wheel or the git commit that this
pinfold was installed from.

examples:
  pinfold new experiments/exp900
  pinfold new experiments/exp901 --from exp108
  pinfold new experiments/exp902 --engine torch
"""

import argparse
import shlex
from pathlib import Path

from pinfold.cli.command import Result
from pinfold.project.project import Project
from pinfold.project.scaffold import create_experiment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--from", dest="original", metavar="EXP", help="copy this experiment")
    start.add_argument(
        "--engine",
        type=str.lower,
        choices=("levanter", "torch"),
        help="torch trains any Hugging Face model; default: levanter",
    )


def run(options: argparse.Namespace) -> Result:
    original = Project.find(options.original) if options.original else None
    folder = options.folder.resolve()
    resolution = create_experiment(folder, original, options.engine or "levanter")
    project, packages = resolution.project, len(resolution.lock.versions)
    text = (
        "".join(f"{note}\n" for note in resolution.notes)
        + f"Made {options.folder}, with {packages} packages locked. Next:\n"
        f"  cd {shlex.quote(str(options.folder))} && uv run launch.py --scale smoke"
    )
    data = {"name": project.name, "path": str(folder), "pin": project.pin and vars(project.pin)}
    source = project.setting("tool", "uv", "sources", "pinfold")
    return Result(text, data | {"source": source, "notes": list(resolution.notes)})
