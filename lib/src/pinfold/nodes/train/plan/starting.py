"""The launcher's share of a run's work: checking its checkpoints, and preparing its data."""

import logging
from collections.abc import Sequence

from pinfold.analysis.data import describe_data
from pinfold.backends.submitting import live_status
from pinfold.graph.context import LaunchContext
from pinfold.graph.options import LaunchOptions
from pinfold.nodes.train.plan.plans import RunPlan
from pinfold.nodes.train.plan.refusals import check_model
from pinfold.nodes.train.plan.tokenizing import token_cache
from pinfold.nodes.train.spec.data import is_trained_on
from pinfold.objectives.base import objective_of
from pinfold.spec.errors import InputError
from pinfold.store.damage import Fault
from pinfold.store.metrics import curve_fault

_log = logging.getLogger(__name__)


def check_resumable(plan: RunPlan, from_step: int | None) -> None:
    """Raise if a run cannot go on from its last checkpoint, or go back to `from_step`."""
    plan.folder.read_record()  # Raises if it is damaged, or from a newer harness.
    shelf = plan.folder.checkpoints
    if from_step is not None:
        shelf.choose(from_step)
        for step in shelf.steps():
            if step > from_step and (readers := shelf.readers(step)):
                raise InputError(
                    f"--from-step would delete step {step} of {plan.run.label}, which the node "
                    f"{readers[0]} has read. Train a copy instead, with --suffix NAME."
                )
        if live_status(plan.folder).state == "running":
            raise InputError(f"{plan.run.label} is running. Stop it before you use --from-step.")
    resumes = max(shelf.steps(), default=0) if from_step is None else from_step
    status = plan.folder.status()
    mark = shelf.curve_mark(resumes) if resumes and status.state != "running" else None
    if why := mark and curve_fault(plan.folder.metrics, mark):
        _log.warning("warning: %s", Fault(str(plan.folder.metrics), why))
    if status.state != "running" and status.step > resumes:
        _log.info(
            "%s had reached step %d, and goes on from its checkpoint of step %d.",
            *(plan.run.label, status.step, resumes),
        )
    for setting in filter(plan.run.get, ("execution.profiler.start", "execution.capture_step")):
        if plan.run.get(setting) <= resumes:
            raise InputError(f"{plan.run.label} resumes after step {resumes}. Raise {setting}.")


def _check_tokens_are_learnable(context: LaunchContext, plan: RunPlan) -> None:
    from pinfold.models import untrained  # It imports NumPy, which planning does without.

    if ids := untrained.frozen_untrained_ids(plan.run):
        data = objective_of(plan.run, token_cache(context)).prepare(plan.inputs)
        untrained.require_learnable(plan.run, data, ids)


def prepare_data(context: LaunchContext, plans: Sequence[RunPlan], options: LaunchOptions) -> None:
    """Tokenize and check every run's data, before the first of them trains."""
    for plan in plans:
        check_model(plan.run)
    if token_cache(context).home:
        context.store.check_writable()
    for plan in plans:
        if plan.preparation:
            described = plan.preparation.folder.record()["data"]
        else:
            data = objective_of(plan.run, token_cache(context)).prepare(plan.inputs)
            described = data.describe(None)
        objective_of(plan.run).try_functions(plan.inputs)
        if plan.run.adapter:
            _check_tokens_are_learnable(context, plan)
        if all(map(is_trained_on, described)) and plan.run.label not in options.scored:
            _log.warning("warning: %s has no data.validation to evaluate on.", plan.run.label)
        for line in describe_data(plan.run, described):
            if line not in context.said:
                context.said.add(line)
                _log.info("%s", line)
