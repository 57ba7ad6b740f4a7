"""Making a graph's nodes: all that is ready at once, and the rest as its inputs are made."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pinfold.analysis.progress import Progress
from pinfold.graph.context import LaunchContext
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.graph import Graph
from pinfold.graph.planning.id_changes import History
from pinfold.graph.planning.plans import AnyPlan, Waiting, workable_among
from pinfold.graph.planning.refusals import load_code, raise_problems, refuse_unworkable
from pinfold.graph.planning.resolver import Resolver
from pinfold.graph.scheduling import background
from pinfold.graph.scheduling.background import BackgroundLauncher
from pinfold.graph.scheduling.dependencies import Awaited, find_awaited
from pinfold.graph.scheduling.frontier import Frontier, final_effort
from pinfold.graph.scheduling.interrupts import Interrupts
from pinfold.graph.scheduling.scheduler import Scheduler
from pinfold.graph.scheduling.starting import (
    is_unfinished,
    jobs_for,
    lacks_preparation,
    note_large_sources,
)
from pinfold.project.pins import harness
from pinfold.spec.errors import InputError
from pinfold.spec.job import Job
from pinfold.spec.node import needs_of
from pinfold.store.cache import cache_folder
from pinfold.store.superseded import note_current

_log = logging.getLogger(__name__)


@dataclass
class Launch:
    """How a launch has ended."""

    plans: dict[str, AnyPlan]
    failures: dict[str, str] = field(default_factory=dict)
    """Why each node failed, by id, since its record may not say."""
    launcher: BackgroundLauncher | None = None
    """The process that goes on in the background, and its log."""
    is_interrupted: bool = False


def launch(
    context: LaunchContext,
    graph: Graph,
    options: LaunchOptions,
    after: Sequence[str] = (),
    detach: bool = False,
    on_start: Callable[[], object] | None = None,
) -> Launch:
    """Make a graph's nodes. `on_start` is called once all checks have passed, before any job."""
    interrupts, history = Interrupts(), History(context)
    _check_rewinding(graph, options)
    model_users = (node for node in graph.nodes.values() if getattr(node, "uses_a_model", False))
    options = replace(
        options, scored=tuple(name for node in model_users for name in needs_of(node))
    )
    if options.reuse:  # This comes first, since a reused run need not fit this hardware.
        context.check_store()
        Resolver(context, graph, "recall").plan_all(history)
    resolver = _first_look(context, graph, options)
    context.check_store()
    awaited = [find_awaited(text, context.cluster, context.store) for text in after]
    first_plans = resolver.plan_all().values()
    with_large_sources = [plan for plan in first_plans if plan.large_sources]
    has_large = bool(with_large_sources)
    if has_large and any(is_unfinished(plan, options) for plan in first_plans):
        context.store.check_writable()  # Fail before hours of reading, not after.
    if has_large and any(plan.provisional for plan in with_large_sources):
        _log.info("Hashing the corpus, once. One that `pinfold stage` wrote needs no reading.")
    if has_large or not context.store.location.local:
        resolver = Resolver(context, graph, final_effort(context))
    resolver.forget_hashes(final_effort(context))
    plans = resolver.plan_all(history if options.reuse else None)
    raise_problems(plans.values())
    note_large_sources(context, plans.values())
    waiting = {
        name: plan
        for name, plan in plans.items()
        if isinstance(plan, Waiting) or lacks_preparation(context, plan, options)
    }
    for plan in waiting.values():
        if plan.preparation:
            plan.preparation.check()
    ready = [plans[name] for name in resolver.graph.nodes if name not in waiting]
    jobs = jobs_for(context, workable_among(ready), options, history)
    for plan in (*waiting.values(), *map(resolver.as_waiting, waiting)):
        plan.folder.store.clear_stop_request(plan.id, made_before=options.launched)
    if on_start:
        on_start()
    frontier = Frontier(context, resolver, waiting, options)
    # Another launcher may have made some of their inputs since they were planned.
    for job in frontier.advance(lambda: {started.id for started in jobs}):
        jobs.append(job)  # One at a time, since the frontier checks `jobs` as it goes on.
    ended = see_through(context, jobs, awaited, interrupts, detach, frontier)
    ended.plans = resolver.plan_all()
    _note_artifacts(context, workable_among(ended.plans.values()))
    ended.failures |= {ended.plans[name].id: why for name, why in frontier.failures.items()}
    return ended


def _note_artifacts(context: LaunchContext, plans: Sequence[AnyPlan]) -> None:
    """Tell `gc` which artifacts are in use. A trial of other code must not take their place."""
    is_dirty = harness.is_dirty() or any(w.origin["dirty"] for w in context.lab.wheels.values())
    is_old_commit = context.project.folder.is_relative_to(cache_folder("checkouts"))
    ids = {plan.node.label: plan.id for plan in plans if not plan.node.trains}
    note_current(context.store, [context.project.name, context.scale, is_dirty, is_old_commit], ids)


def see_through(
    context: LaunchContext,
    jobs: Sequence[Job],
    after: Sequence[Awaited],
    interrupts: Interrupts,
    detach: bool = False,
    frontier: Frontier | None = None,
) -> Launch:
    """Run the jobs to their end, or with `detach` leave them running in the background."""
    scheduler = Scheduler(context, interrupts, Progress(), after, frontier)
    launcher = None
    if detach and background.is_needed(scheduler, jobs):
        launcher = background.start(scheduler, jobs)
    else:
        scheduler.run(jobs, wait=not detach)
    return Launch({}, scheduler.failures, launcher, interrupts.asked)


def _first_look(context: LaunchContext, graph: Graph, options: LaunchOptions) -> Resolver:
    """Make every check that is possible before a remote store is asked or a large corpus read."""
    is_local = bool(context.store.location.local)
    resolver = Resolver(context, graph, "guess", reads_store=is_local)
    plans = list(resolver.plan_all().values())
    raise_problems(plans)
    load_code(context, (plan.node for plan in plans))
    # A finished node needs nothing, and `prepare` asks for no accelerator.
    started = [plan for plan in plans if options.trains or not plan.node.trains]
    refuse_unworkable(
        context, [plan for plan in started if not is_local or is_unfinished(plan, options)]
    )
    return resolver


def _check_rewinding(graph: Graph, options: LaunchOptions) -> None:
    """Refuse `--from-step` for several runs, or for a run that another node depends on.

    That run's weights would change under the nodes that have been planned on them.
    """
    for name, node in graph.nodes.items() if options.from_step is not None else ():
        for need in needs_of(node):
            if need in options.rewound and graph.nodes[need].trains:
                raise InputError(
                    f"--from-step would also take {need} back, which {name} needs. Pick the run "
                    "with --only."
                )
    runs = [name for name in options.rewound if name in graph.nodes and graph.nodes[name].trains]
    if options.from_step is not None and graph.can_grow and not runs:
        raise InputError("--from-step takes one run back. Pick it with --only.")
    if options.from_step is not None and len(runs) > 1:
        raise InputError(
            f"--from-step deletes later checkpoints, and would take {len(runs)} runs back. Pick "
            f"one with --only, as in --only {runs[0]}."
        )
