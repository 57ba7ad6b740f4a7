"""The last checks on planned nodes, and the jobs for those that have work left."""

import logging
from collections.abc import Iterable, Sequence

from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import by_kind, job_kind_of
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.id_changes import History
from pinfold.graph.planning.plans import AnyPlan, Waiting
from pinfold.spec.job import Job

_log = logging.getLogger(__name__)


def distinct[P: AnyPlan](plans: Iterable[P]) -> list[P]:
    """Return one plan for each id, since an override can make two runs of a sweep the same."""
    first: dict[str, P] = {}
    for plan in plans:
        if (kept := first.setdefault(plan.id, plan)) is not plan:
            _log.info("%s has the same settings as %s: one run.", plan.node.label, kept.node.label)
    return list(first.values())


def is_unfinished(plan: AnyPlan, options: LaunchOptions) -> bool:
    if isinstance(plan, Waiting):
        return True
    return plan.node.has_job and job_kind_of(plan.node).is_unfinished(plan, options)


def lacks_preparation(context: LaunchContext, plan: AnyPlan, options: LaunchOptions) -> bool:
    preparation = plan.preparation
    return bool(preparation and is_unfinished(plan, options) and not preparation.is_ready(context))


def jobs_for(
    context: LaunchContext, plans: Sequence[AnyPlan], options: LaunchOptions, history: History
) -> list[Job]:
    """Return the jobs of the nodes that have work left. Any error comes before the first job."""
    pending = {plan.id: plan for plan in distinct(plans) if is_unfinished(plan, options)}
    explain_skipped(plans, list(pending.values()), options)
    for plan in pending.values():
        job_kind_of(plan.node).check_start(plan, options)
        for line in history.explain(plan) if options.explains else ():
            _log.info("%s", line)
    for kind, alike in by_kind(pending.values(), lambda plan: plan.node).items():
        kind.prepare(context, alike, options)
    started = [plan for plan in pending.values() if options.trains or not plan.node.trains]
    if started:
        context.store.check_writable()
    jobs = [job_kind_of(plan.node).make_job(context, plan, options) for plan in started]
    for plan in started:
        plan.folder.store.clear_stop_request(plan.id, made_before=options.launched)
        job_kind_of(plan.node).protect_inputs(plan)
    for plan in {plan.id: plan for plan in plans if plan.id not in pending}.values():
        jobs += job_kind_of(plan.node).repairs(context, plan)
    return jobs


def note_large_sources(context: LaunchContext, plans: Iterable[AnyPlan]) -> None:
    """Store the digests of large sources, so that `status` on any machine need not read them."""
    large = {path: sha256 for plan in plans for path, sha256 in plan.large_sources.items()}
    for path, sha256 in large.items():
        if context.store.source_digest(path) != sha256:
            context.store.note_source(path, sha256)


def explain_skipped(
    plans: Sequence[AnyPlan], pending: Sequence[AnyPlan], options: LaunchOptions
) -> None:
    ids = {plan.id for plan in pending}
    if skipped := [plan for plan in plans if plan.id not in ids]:
        _log.info("Already finished: %s.", ", ".join(plan.node.label for plan in skipped))
    if options.placed and any(plan.node.trains for plan in skipped):
        _log.warning(
            "warning: %s is not part of a run's id, so it starts no new run. Add --suffix NAME "
            "to train a copy with it.",
            ", ".join(options.placed),
        )
