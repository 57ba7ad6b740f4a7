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
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from pinfold.cli.command import Result
from pinfold.cli.projects import choose_projects
from pinfold.cli.selection import Selection
from pinfold.graph.planning.plans import Preparation
from pinfold.graph.scheduling.starting import distinct
from pinfold.project.packages.accelerators import accelerator_here
from pinfold.project.project import Project, discover
from pinfold.project.reproduce import contracts
from pinfold.project.reproduce.remaking import reproduce
from pinfold.project.reproduce.results import (
    COMMITTED_SCALES,
    encode_results,
    read_results,
    results_file,
)
from pinfold.project.reproduce.verdict import Verdict, compare_sweeps
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.spec.field_types import Count, FieldType, NonNegative
from pinfold.store.documents import Document
from pinfold.store.location import Location
from pinfold.store.outputs import StoredPath
from pinfold.store.runs import ARTIFACTS, RUN_ID, NodeFolder, Status, Store
from pinfold.workspace.results import Results

_WORST_LAST = ("identical", "within tolerance", "different")
_log = logging.getLogger(__name__)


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
    options.targets = list(map(with_store, options.targets))
    if options.all or not any(map(_names_a_run, options.targets)):
        if options.steps or options.extra or options.packages or options.chain:
            raise InputError(
                "--steps and --extra go with a run's path, not with an experiment. So do "
                "--chain and --packages: for an experiment, run `pinfold packages pull` first."
            )
        return _experiments(options)
    if options.scale or options.update:
        raise InputError("--scale and --update go with an experiment, not with a run's path.")
    folders = [find_run(target) for target in options.targets]
    how = (options.steps, options.tolerance, options.extra or "", options.packages, options.chain)
    return _result(reproduce(folders, *how))


def launcher_verb(selection: Selection) -> Result:
    options, site = selection.options, selection.site
    picked = selection.everything().values()
    plans = distinct(one for one in picked if one.node.has_job and not isinstance(one, Preparation))
    if unmade := [plan.node.label for plan in plans if not _has_begun(plan.folder.status())]:
        raise InputError(
            f"Not trained yet: {', '.join(unmade)}. Train them, or pick others with --only; an "
            "id from `status` reaches a run of an earlier pin."
        )
    extra = accelerator_here(site.project, site.lock) or ""
    folders, chain = [plan.folder for plan in plans], bool(options["chain"])
    verdicts = reproduce(folders, options["steps"], None, extra, site.cluster.packages, chain)
    by_id = {one.id: dataclasses.asdict(one) for one in verdicts}
    described = map(selection.describe, plans)
    nodes = [one | by_id[one["id"]] | {"steps": one.get("steps")} for one in described]
    result = _result(verdicts)
    return Result(result.text, result.data | Results(nodes, "").to_dict(), result.exit_code)


def _has_begun(status: Status) -> bool:
    return bool(status.step or status.state == "done")


def find_run(path: str) -> NodeFolder:
    stored = StoredPath.parse(str(Location.parse(path)))
    is_output = stored and stored.part == "out"  # As the JSON gives an artifact's path.
    folder = NodeFolder.open(
        stored.folder if stored and is_output else path.removesuffix("/record.json")
    )
    Store(folder.location).check_reachable()
    folder.record()  # Raises if there is none.
    return folder


def with_store(target: str) -> str:
    """A bare id is looked up in `./runs`, and then in every experiment's own store."""
    if not RUN_ID.fullmatch(target) or Path(target).exists():
        return target

    def stores() -> Iterator[Path]:
        yield Path("runs")
        yield from (folder / "runs" for folder in discover(Path.cwd())[1])

    found = (home / target for store in stores() for home in (store, store / ARTIFACTS))
    return str(next(filter(Path.exists, found), f"runs/{target}"))


def _names_a_run(target: str) -> bool:
    is_path = "/" in target or Path(target).exists()
    return is_path and not Path(target, "pyproject.toml").exists()


def _result(verdicts: Sequence[Verdict]) -> Result:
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
    committed = read_results(project.folder, scale, with_scores=True)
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
