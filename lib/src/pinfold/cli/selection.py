"""From a command line to the runs that it means, and the store that they are in."""

import collections
import contextlib
import copy
import fnmatch
import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from pinfold.cli.options import Options
from pinfold.dispatch.plan import Effort, Plan, Planner, anchor_paths, record_header
from pinfold.dispatch.profiles import load_cluster, package_caches, sized_for
from pinfold.dispatch.submitting import live_status
from pinfold.pins import harness
from pinfold.pins.differences import facts
from pinfold.pins.environment import check_environment
from pinfold.pins.lock import Lock
from pinfold.pins.packages.accelerators import accelerator_here, install_accelerator
from pinfold.pins.packages.verifying import ProjectEnvironment
from pinfold.pins.project import Project
from pinfold.report.ranking import ranking, ranking_text
from pinfold.report.runs import describe_run
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.run import Run
from pinfold.store.cache import adopt_archived_cache
from pinfold.store.credentials import credentials_problem
from pinfold.store.documents import Document
from pinfold.store.runs import RUN_ID, Status, Store

Runs = Callable[..., Iterable[Run] | Run]
_WATCHING_VERBS = ("status", "logs", "stop", "metrics", "report", "reproduce")
_STARTING_VERBS = ("run", "plan", "benchmark", "tune")
_WORKING_VERBS = (*_STARTING_VERBS, "export")
_log = logging.getLogger(__name__)


class Selection:
    def __init__(self, function: Runs, folder: Path, options: Options) -> None:
        self.options = options
        self.project = Project.load(folder)
        self.cluster = load_cluster(options.cluster, folder, options.placement)
        default_store = self.cluster.store or str(self.project.folder / "runs")
        self.store = Store.open(default_store if options.store is None else options.store)
        # `run` first says all that it can without the store.
        if options.verb not in _STARTING_VERBS:
            self.check_store()
        self._runs = _up_to(options.max_size, _build_runs(function, options))
        adopt_archived_cache(self.project.folder)
        self.lock = Lock.read(self.project.folder)
        self._drift = self._check_environment()
        if options.verb in _WORKING_VERBS:
            self._install_accelerator()
        self.closures: dict[str, Document] = {}

    def check_store(self) -> None:
        if problem := credentials_problem(str(self.store.location)):
            raise InputError(problem)
        self.store.check_reachable()

    def plans(self, effort: Effort | None = None) -> list[Plan]:
        effort = effort or ("guess" if self.options.verb in _STARTING_VERBS else "recall")
        stored = [self._stored_plan(pattern) for pattern in self.options.only]
        if stored and all(stored):
            return list(filter(None, stored))
        planner = Planner(self.project, self.lock, self._drift, self.store, effort)
        patterns = self.options.only or ["*"]
        by_id = any(map(RUN_ID.fullmatch, patterns))
        changes = anchor_paths(self.options.overrides, Path.cwd())
        labels = {key: value for key, value in changes.items() if key == "suffix"}
        runs = [run.override(labels) for run in self._runs]
        named = [run for run in runs if by_id or any(_matches(run, p) for p in patterns)]
        for section in ("dpo", "dpo.lora"):
            is_set = any(path.startswith(f"{section}.") for path in changes)
            if is_set and len({run.get(section) is None for run in named}) > 1:
                raise InputError(
                    f"Only some of these runs have {section}, and --set would give it to all. "
                    "Pick them with --only."
                )
        pairs = [(run, planner.plan(run.override(changes))) for run in named]
        for pattern in patterns:
            if not any(_matches(run, pattern) or pattern == plan.id for run, plan in pairs):
                choices = list_choices(pattern, (run.name for run in self._runs))
                raise InputError(f"--only {pattern!r} matches no run. {choices}")
        return [
            plan for run, plan in pairs if any(_matches(run, p) or p == plan.id for p in patterns)
        ]

    def varied(self, names: Iterable[str], changes: Mapping[str, object]) -> "Selection":
        """Some of the runs, with further overrides. A new length replaces any that was given."""
        other = copy.copy(self)
        options = other.options = copy.copy(self.options)
        replaced = ("train.epochs", "train.tokens") if "train.steps" in changes else ()
        kept = {path: value for path, value in options.overrides.items() if path not in replaced}
        options.only, options.overrides = list(names), kept | dict(changes)
        return other

    def cluster_for(self, run: Run) -> Cluster:
        return self.cluster if "nodes" in self.options.placement else sized_for(self.cluster, run)

    def describe(self, plan: Plan, status: Status | None = None) -> Document:
        status = status or live_status(plan.folder)
        labels = {"name": plan.run.label, "spec": plan.run.to_dict()}
        header = status.record or record_header(plan, self.project)
        return describe_run(header | labels, plan.folder, status)

    def _stored_plan(self, pattern: str) -> Plan | None:
        """An id reaches any run in the store, whatever options or edits have come since."""
        if self.options.verb in _STARTING_VERBS or not RUN_ID.fullmatch(pattern):
            return None
        folder = self.store.run(pattern)
        record = folder.read_record()
        return (
            record
            and Plan(
                Run.from_dict(record["spec"]), pattern, record["inputs"], folder, record["tokens"]
            )
        ) or None

    def _check_environment(self) -> list[str]:
        try:
            environment = ProjectEnvironment(self.project, self.lock)
            if environment.is_in_use and not harness.is_dirty() and environment.verify():
                # The launcher may have imported some of what has just been replaced.
                os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
            drift = check_environment(self.project, self.lock)
        except InputError as error:
            # A broken environment must not keep anyone from watching or stopping a live run.
            if self.options.verb not in _WATCHING_VERBS:
                raise
            _log.warning("warning: %s", error)
            return []
        for line in drift:
            _log.warning("warning: with an unpinned harness, %s.", line)
        return drift

    def _install_accelerator(self) -> None:
        """Into our own environment, if that is where workers will run."""
        cluster = self.cluster
        if cluster.is_this_machine:
            name = accelerator_here(self.project, self.lock)
        elif cluster.installs or self.options.verb == "plan" or not cluster.device:
            return
        else:
            name = cluster.device.platform
        # An accelerator that the lock lacks is among the problems that preflight lists.
        if name and (cluster.is_this_machine or any(p.extra == name for p in self.lock.packages)):
            caches = package_caches(cluster, self.store)
            install_accelerator(self.project, self.lock, name, caches)


def distinct(plans: Iterable[Plan]) -> list[Plan]:
    """One plan for each id. An override can make two runs of a sweep the same run."""
    first: dict[str, Plan] = {}
    for plan in plans:
        if (kept := first.setdefault(plan.id, plan)) is not plan:
            _log.info("%s has the same settings as %s: one run.", plan.run.label, kept.run.label)
    return list(first.values())


def summary(plans: Sequence[Plan], runs: Sequence[Document]) -> str:
    """What stands under a table of runs."""
    return task_summary(plans, runs) or ranking_text(rank(plans, runs))


def rank(plans: Sequence[Plan], runs: Sequence[Document]) -> list[Document]:
    known = [facts({"spec": plan.run.to_dict(), "inputs": plan.inputs}) for plan in plans]
    return ranking([run | {"facts": one} for run, one in zip(runs, known, strict=True)])


def task_summary(plans: Sequence[Plan], runs: Sequence[Document]) -> str:
    """What a torch task has to say of its finished runs."""
    done = [
        (p.run.torch, run) for p, run in zip(plans, runs, strict=True) if run["state"] == "done"
    ]
    if len({torch and torch.task for torch, _ in done}) != 1 or not (first := done[0][0]):
        return ""
    # A run that is picked by its id may be older than the task's code.
    with contextlib.suppress(InputError):
        return first.load().summary([run | {"options": t and t.options} for t, run in done])
    return ""


def _build_runs(function: Runs, options: Options) -> list[Run]:
    built = function(options.scale, **options.experiment)
    runs = list(built) if isinstance(built, Iterable) else [built]
    if not runs or not all(isinstance(run, Run) for run in runs):
        raise InputError(f"The experiment must return a list of Run, not {brief(built)}.")
    runs = [run if type(run) is Run else run.as_plain(Run) for run in runs]
    for name, count in collections.Counter(run.label for run in runs).items():
        if count > 1:
            raise InputError(f"{count} runs are named {name}. Give each its own name.")
    return runs


def _up_to(size: str | None, runs: list[Run]) -> list[Run]:
    """A label means its rung, whose exact count may be larger: OLMo's 1B has 1.28B."""
    if size is None:
        return runs
    from pinfold.report.scaling.rows import count_of

    counts = [(run.get("rung.size") or "", run.non_embedding_parameters) for run in runs]
    labels = ", ".join(dict.fromkeys(label for label, _ in counts if label))
    if not labels:
        raise InputError("--max-size is for a ladder, and these runs are none. Use --only.")
    if named := [count for label, count in counts if label.lower() == size.strip().lower()]:
        return [run for run, (_, count) in zip(runs, counts, strict=True) if count <= max(named)]
    limit = count_of(size, f"--max-size takes one of {labels}; or it")
    if kept := [run for run, (_, count) in zip(runs, counts, strict=True) if count <= limit]:
        return kept
    raise InputError(f"No rung is as small as --max-size {size}. Choose from: {labels}.")


def _matches(run: Run, pattern: str) -> bool:
    return fnmatch.fnmatchcase(run.name, pattern) or fnmatch.fnmatchcase(run.label, pattern)
