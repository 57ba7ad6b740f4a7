"""The verb `tune`, which times short probes one axis at a time, each from the fastest so far."""

import contextlib
import logging
import os
import shlex
import typing
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypedDict, cast

from pinfold.analysis.speed import TimedProbe, TimedRun, probe_table
from pinfold.backends.profiles import forwarded
from pinfold.graph.kind import cluster_for
from pinfold.nodes.train.plan.plans import RunPlan
from pinfold.nodes.train.plan.refusals import obstacles
from pinfold.preflight.checks import packages_on
from pinfold.preflight.fitting import Fit, fit
from pinfold.preflight.hardware import hardware_of
from pinfold.preflight.kernels import attention_kernel
from pinfold.preflight.probes import SETTINGS, Axis, Probe, alternatives, applies
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.workspace.experiment import Experiment
from pinfold.workspace.measuring import runs_to_time, steps_to_time, timed
from pinfold.workspace.result import Result, unless_interrupted
from pinfold.workspace.selection import PickedNodes, Wanted

_NOISE = 0.02
"""The smallest relative gain in speed that is worth a flag."""

_log = logging.getLogger(__name__)


class SkippedProbe(TypedDict):
    probe: str
    why: str


class Fastest(TypedDict):
    """How to launch a run in the fastest way that was found."""

    options: list[str]
    environment: dict[str, str]


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuning(Result):
    runs: list[TimedProbe]
    """The probes that were timed, the fastest first."""
    skipped: list[SkippedProbe]
    best: Fastest


def tune(
    workspace: Experiment,
    nodes: Wanted,
    *,
    steps: int | None = None,
    over: Sequence[Axis] = (),
    xla_flags: Sequence[str] | None = None,
) -> Tuning:
    """Time ways to carry out one run, and give the flags of the fastest. `over` limits the axes."""
    with workspace.picking(nodes, "tune") as picked:
        tuner = _Tuner(workspace, picked, steps, over, xla_flags)
        with contextlib.suppress(KeyboardInterrupt):
            tuner.search()
    if not (ranked := sorted(tuner.measured, key=lambda run: run["step_seconds"])):
        if tuner.is_interrupted:
            raise KeyboardInterrupt
        reasons = "".join(f"\n  {skipped['probe']}: {skipped['why']}" for skipped in tuner.skipped)
        raise PinfoldError(f"No probe of {tuner.plan.run.label} could be timed.{reasons}")
    best = tuner.best
    environment = {"XLA_FLAGS": tuner.all_flags(best)} if best.xla_flags else {}
    words = [*(f"{k}={shlex.quote(v)}" for k, v in environment.items()), "uv run launch.py ..."]
    closing = f"Launch with: {' '.join([*words, *best.options])}"
    if best == Probe():
        closing = f"Nothing is more than {_NOISE:.0%} faster than the run as given."
    notes = "\n".join(
        f"Not timed: {skipped['probe']}. {skipped['why']}" for skipped in tuner.skipped
    )
    text = "\n\n".join(filter(None, [probe_table(ranked), notes, closing]))
    fastest = Fastest(options=best.options, environment=environment)
    tuning = Tuning(runs=ranked, skipped=tuner.skipped, best=fastest, text=text)
    return unless_interrupted(tuning, tuner.is_interrupted)


class _Tuner:
    def __init__(
        self,
        workspace: Experiment,
        picked: PickedNodes,
        steps: int | None,
        over: Sequence[Axis],
        xla_flags: Sequence[str] | None,
    ) -> None:
        self._workspace, self._selection, self._xla_flags = workspace, picked, xla_flags
        self._name, self.plan = _one_run(runs_to_time(picked))
        self._steps = steps_to_time(steps, [self.plan])
        self._cluster = cluster_for(picked.context, self.plan.run)
        self._hardware = hardware_of(self._cluster, self.plan.run)
        self._given_flags = forwarded(self._cluster).get("XLA_FLAGS", "")
        self._axes = _axes(self.plan, picked.selection.overrides, over, bool(xla_flags))
        self.measured: list[TimedProbe] = []
        self.skipped: list[SkippedProbe] = []
        self.best, self._best_seconds = Probe(), float("inf")
        self.is_interrupted = True

    def search(self) -> None:
        self._try(Probe())
        for axis in self._axes:
            start, fitted = self.best, self._fitted(self.best)
            for change in self._alternatives(axis, fitted):
                self._try(start | change)
        self.is_interrupted = False

    def all_flags(self, probe: Probe) -> str:
        return f"{self._given_flags} {probe.xla_flags}".strip()

    def _alternatives(self, axis: str, fitted: Fit) -> list[Probe]:
        platform, picked = self._hardware.platform, self._selection
        packages = packages_on(self._cluster, platform, picked.context.lock)
        kernel = attention_kernel(fitted.run, platform, packages)
        per_node = (self._hardware.devices or 1) // self._cluster.node_count
        return alternatives(axis, fitted, kernel, per_node, self._xla_flags)

    def _fitted(self, probe: Probe) -> Fit:
        return fit(self.plan.run.override(probe.changes), self._hardware)

    def _try(self, probe: Probe) -> None:
        fitted = self._fitted(probe)
        if problems := obstacles(self._selection.context, fitted):
            # Another probe may fit in memory where the run as given does not, but no probe
            # mends any other fault.
            if probe == Probe() and fitted.has_room:
                raise InputError(f"{self.plan.run.label} cannot be tuned. {' '.join(problems)}")
            self.skipped.append({"probe": str(probe), "why": problems[0]})
            return
        _log.info("Probe %d: %s", len(self.measured) + 1, probe)
        with _xla_flags(self.all_flags(probe)):
            result = timed(
                self._workspace,
                self._selection,
                {self._name: self.plan},
                self._steps,
                **probe.changes,
            )
        (run,) = cast(list[TimedRun], result.nodes)
        if run["state"] != "done":
            self.skipped.append({"probe": str(probe), "why": run["message"] or run["state"]})
            return
        self.measured.append({**run, "probe": str(probe), "memory_gib": fitted.memory_gib})
        if run["step_seconds"] * (1 + _NOISE) < self._best_seconds:
            self.best, self._best_seconds = probe, run["step_seconds"]


def _one_run(plans: dict[str, RunPlan]) -> tuple[str, RunPlan]:
    """Return the name and plan of the run to tune, or raise if the runs differ in their work.

    A sweep over learning rates or seeds has one speed, so its first run stands for all.
    """

    def work(plan: RunPlan) -> str:
        run, train = plan.run, plan.run.train
        batches = (train.batch_size, train.seq_len, train.precision)
        return str((run.model, run.torch, run.jax, run.engine, run.adapter, run.execution, batches))

    if len(set(map(work, plans.values()))) > 1:
        names = ", ".join(plan.run.name for plan in plans.values())
        raise InputError(f"These runs differ in their work. Pick one with --only: {names}.")
    return next(iter(plans.items()))


def _axes(
    plan: RunPlan, overrides: Iterable[str], over: Sequence[Axis], has_xla_flags: bool
) -> list[str]:
    """Return the axes to search, without those whose settings the command line has fixed."""
    held = [a for a, s in SETTINGS.items() if any(p.startswith(s) for p in overrides)]
    for axis in over:
        if axis in held:
            changed = " or ".join(SETTINGS[axis])
            raise InputError(f"--over {axis} would change {changed}. Leave one of them out.")
        if not applies(axis, plan.run):
            raise InputError(f"--over {axis} does not apply to this run. Leave it out.")
    axes = [axis for axis in typing.get_args(Axis) if axis in (over or [axis])]
    if has_xla_flags and ("xla" not in axes or not applies("xla", plan.run)):
        raise InputError("--xla-flags needs a Levanter run, and xla among the axes of --over.")
    return [axis for axis in axes if axis not in held and applies(axis, plan.run)]


@contextlib.contextmanager
def _xla_flags(flags: str) -> Iterator[None]:
    """Set XLA_FLAGS in the launcher's environment, from which every back end forwards it."""
    before = os.environ.pop("XLA_FLAGS", None)
    os.environ.update({"XLA_FLAGS": flags} if flags else {})
    try:
        yield
    finally:
        os.environ.pop("XLA_FLAGS", None)
        os.environ.update({} if before is None else {"XLA_FLAGS": before})
