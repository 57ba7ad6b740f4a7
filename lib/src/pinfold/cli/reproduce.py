"""Train a stored run, or experiments' committed results, again and compare.

A run is rebuilt from its record alone: its own harness, lock and data. An experiment is run in
its own environment, and held against its results/ folder. Exits 1 if anything is different.

examples:
  pinfold reproduce experiments/exp108/runs/ID --steps 20
  pinfold reproduce --all
  pinfold reproduce exp108 --scale laptop --update
"""

import argparse
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from pinfold.cli.choosing import choose_projects
from pinfold.cli.frame import Result
from pinfold.cli.selection import Selection, distinct
from pinfold.pins import contracts
from pinfold.pins.packages.accelerators import accelerator_here
from pinfold.pins.project import Project, discover
from pinfold.pins.reproduce import reproduce
from pinfold.pins.results import COMMITTED_SCALES, encode_results, read_results, results_file
from pinfold.pins.verdict import Verdict, compare_sweeps
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.spec.kinds import Count, Kind, NonNegative
from pinfold.store.documents import Document
from pinfold.store.location import Location
from pinfold.store.runs import RUN_ID, RunFolder, Store

_WORST_LAST = ("identical", "within tolerance", "different")
_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="*", metavar="RUN|EXP", help="a run's path or id; an experiment")
    add("--all", action="store_true", help="every experiment, frozen ones too")
    add("--steps", type=int, metavar="N", help="a run: check only its first N steps")
    add("--extra", choices=["gpu", "tpu"], help="a run: install this extra, to use an accelerator")
    add("--packages", metavar="STORE", help="a run: install from this store's package cache")
    add("--scale", choices=COMMITTED_SCALES, help="an experiment: which results; default: smoke")
    add("--update", action="store_true", help="an experiment: write its results instead")
    add("--tolerance", type=float, metavar="X", help="the relative difference to allow")


def run(options: argparse.Namespace) -> Result:
    Kind.of(Count | None).check(options.steps, "--steps")
    Kind.of(NonNegative | None).check(options.tolerance, "--tolerance")
    if not options.targets and not options.all:
        raise InputError("Give a run's path, an experiment, or --all.")
    options.targets = list(map(with_store, options.targets))
    if options.all or not any(map(_names_a_run, options.targets)):
        if options.steps or options.extra or options.packages:
            raise InputError(
                "--steps and --extra go with a run's path, not with an experiment. So does "
                "--packages: for an experiment, run `pinfold packages pull` first."
            )
        return _experiments(options)
    if options.scale or options.update:
        raise InputError("--scale and --update go with an experiment, not with a run's path.")
    folders = [find_run(target) for target in options.targets]
    return _runs(folders, options.steps, options.tolerance, options.extra or "", options.packages)


def launcher_verb(selection: Selection) -> Result:
    plans = distinct(selection.plans())
    if untrained := [plan.run.label for plan in plans if not plan.folder.status().step]:
        raise InputError(
            f"Not trained yet: {', '.join(untrained)}. Train them, or pick others with --only; an "
            "id from `status` reaches a run of an earlier pin."
        )
    extra = accelerator_here(selection.project, selection.lock) or ""
    folders, packages = [plan.folder for plan in plans], selection.cluster.packages
    result = _runs(folders, selection.options["steps"], None, extra, packages)
    runs = [selection.describe(p) | v for p, v in zip(plans, result.data["runs"], strict=True)]
    for described, plan in zip(runs, plans, strict=True):
        described["steps"] = plan.run.train.total_steps
    return Result(result.text, result.data | {"runs": runs}, result.exit_code)


def find_run(path: str) -> RunFolder:
    folder = RunFolder.open(path.removesuffix("/record.json"))
    Store(folder.location).check_reachable()
    if folder.read_record() is None:
        raise InputError(f"There is no run at {path}: it has no record.json.")
    return folder


def with_store(target: str) -> str:
    """A bare id is looked up in `./runs`, and then in every experiment's own store."""
    if not RUN_ID.fullmatch(target) or Path(target).exists():
        return target
    if Path("runs", target).exists():
        return f"runs/{target}"
    found = (folder / "runs" / target for folder in discover(Path.cwd())[1])
    return str(next(filter(Path.exists, found), f"runs/{target}"))


def _names_a_run(target: str) -> bool:
    is_path = "/" in target or Path(target).exists()
    return is_path and not Path(target, "pyproject.toml").exists()


def _runs(
    folders: Sequence[RunFolder],
    steps: int | None,
    tolerance: float | None,
    extra: str,
    packages: str | None,
) -> Result:
    verdicts = [reproduce(folder, steps, tolerance, extra, packages) for folder in folders]
    data = _summary(verdicts)
    return Result("\n".join(map(str, verdicts)), data, int(data["verdict"] == "different"))


def _summary(verdicts: Sequence[Verdict]) -> Document:
    worst = max((one.verdict for one in verdicts), key=_WORST_LAST.index, default="different")
    return {"verdict": worst, "runs": [dataclasses.asdict(one) for one in verdicts]}


def _experiments(options: argparse.Namespace) -> Result:
    scale = options.scale or "smoke"
    projects = choose_projects(options.targets, options.all, skip_frozen=options.update)
    if options.update:
        return _update(projects, scale)
    reports, lines, everything = [], [], []
    for project in projects:
        _log.info("Reproducing %s at the %s scale", project.name, scale)
        try:
            verdicts = _check(project, scale, options.tolerance)
        except PinfoldError as error:
            verdicts = [Verdict(scale, "", "different", 0, 0, reasons=[str(error)])]
        everything += verdicts
        reports.append({"name": project.name, "scale": scale} | _summary(verdicts))
        lines += [f"{project.name} {verdict}" for verdict in verdicts]
    worst = _summary(everything)["verdict"]
    if worst == "different":
        lines.append(f"If that is meant, record it: pinfold reproduce EXP --scale {scale} --update")
    data = {"verdict": worst, "experiments": reports}
    return Result("\n".join(lines), data, int(worst == "different"))


def _check(project: Project, scale: str, tolerance: float | None) -> list[Verdict]:
    committed = read_results(project.folder, scale)
    if committed is None:
        raise PinfoldError(f"there is no {results_file(project.folder, scale)}")
    # Ids move with every bump, and results need not. Only a frozen experiment's are a promise.
    trained = contracts.train(project.folder, scale)
    return compare_sweeps(committed, trained, tolerance, ids_must_match=project.frozen)


def _update(projects: Sequence[Project], scale: str) -> Result:
    files = [results_file(project.folder, scale) for project in projects]
    for project, file in zip(projects, files, strict=True):
        if file.exists():
            project.require_unfrozen()
    for project, file in zip(projects, files, strict=True):
        outcomes = contracts.train(project.folder, scale, own_store=True)
        Location.parse(file).write(encode_results(scale, outcomes))
    written = list(map(str, files))
    return Result("\n".join(f"Wrote {file}" for file in written), {"written": written})
