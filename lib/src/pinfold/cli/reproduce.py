"""Make a stored run or artifact, or experiments' committed results, again and compare.

A node is rebuilt from its record alone: its own harness, lock and data. An experiment is run in
its own environment, and held against its results/ folder. Exits 1 if anything is different.

examples:
  pinfold reproduce experiments/exp108/runs/ID --steps 20
  pinfold reproduce experiments/exp494/runs/ID --chain
  pinfold reproduce --all
  pinfold reproduce exp108 --scale laptop --update
"""

import argparse
from pathlib import Path

from pinfold.project.reproduce.results import (
    COMMITTED_SCALES,
)
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Count, FieldType, NonNegative
from pinfold.workspace.projects import with_store
from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="*", metavar="RUN|EXP", help="a run's path or id; an experiment")
    add("--all", action="store_true", help="every experiment, frozen ones too")
    add("--steps", type=int, metavar="N", help="a run: check only its first N steps")
    add("--chain", action="store_true", help="a run: first make again all that it came from")
    add("--extra", choices=["gpu", "tpu"], help="a run: install this extra, to use an accelerator")
    add("--packages", metavar="STORE", help="a run: install from this store's package cache")
    add("--scale", choices=COMMITTED_SCALES, help="an experiment: which results; default: smoke")
    add("--update", action="store_true", help="an experiment: write its results instead")
    add("--tolerance", type=float, metavar="X", help="the relative difference to allow")


def run(options: argparse.Namespace) -> Result:
    FieldType.of(Count | None).check(options.steps, "--steps")
    FieldType.of(NonNegative | None).check(options.tolerance, "--tolerance")
    if not options.targets and not options.all:
        raise InputError("Give a run's path, an experiment, or --all.")
    targets, tolerance = list(map(with_store, options.targets)), options.tolerance
    if not options.all and any(map(_names_a_run, targets)):
        if options.scale or options.update:
            raise InputError("--scale and --update go with an experiment, not with a run's path.")
        return Workspace.reproduce_stored(
            targets,
            steps=options.steps,
            tolerance=tolerance,
            extra=options.extra or "",
            packages=options.packages,
            chain=options.chain,
        )
    if options.steps or options.extra or options.packages or options.chain:
        raise InputError(
            "--steps and --extra go with a run's path, not with an experiment. So do "
            "--chain and --packages: for an experiment, run `pinfold packages pull` first."
        )
    scale = options.scale or "smoke"
    if options.update:
        return Workspace.update_results(targets, every=options.all, scale=scale)
    return Workspace.reproduce_results(targets, every=options.all, scale=scale, tolerance=tolerance)


def _names_a_run(target: str) -> bool:
    is_path = "/" in target or Path(target).exists()
    return is_path and not Path(target, "pyproject.toml").exists()
