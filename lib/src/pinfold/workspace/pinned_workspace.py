"""`pinfold run`: launching an experiment of any pin through this harness's back ends."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from pinfold.analysis.runs import results_table
from pinfold.analysis.summary import NodeSummary
from pinfold.graph.context import LaunchContext
from pinfold.graph.describing import status_after
from pinfold.graph.scheduling.dependencies import find_awaited
from pinfold.graph.scheduling.executor import see_through
from pinfold.graph.scheduling.interrupts import Interrupts
from pinfold.graph.scheduling.jobs import describe_submission
from pinfold.graph.scheduling.starting import distinct, explain_skipped
from pinfold.project.pins.checkout import Checkout
from pinfold.spec.errors import InputError
from pinfold.store.runs import FINAL_STATES, Status
from pinfold.workspace import watching
from pinfold.workspace.launching import launch_options, launch_results
from pinfold.workspace.pinned import PinnedRuns
from pinfold.workspace.planning import add_submission
from pinfold.workspace.results import Results, summarized
from pinfold.workspace.selection import Picked, Selection, Wanted


class PinnedWorkspace:
    """An experiment that runs in its own environment, and is known only by its launcher's JSON.

    `experiment` is a name, a folder or `NAME@COMMIT`, and `arguments` go to its launcher. Each verb
    takes a `Selection`, and ignores all of its fields but `only`.
    """

    status = watching.status
    read_logs = watching.read_logs
    stop = watching.stop

    def __init__(
        self,
        experiment: str,
        arguments: Sequence[str] = (),
        *,
        store: str | None = None,
        cluster: str = "local",
        **placement: object,
    ) -> None:
        self._checkout, self._arguments = Checkout.find(experiment), arguments
        checkout = self._checkout
        self.context = LaunchContext.open(
            checkout.project, cluster, store, placement, checkout.home
        )

    def python(self, verb: str) -> Path:
        """Return the Python of the experiment's own environment, with what the verb needs."""
        return self._runs(Selection(nodes=()), verb).python

    @contextlib.contextmanager
    def picking(self, nodes: Wanted, verb: str) -> Iterator[Picked]:
        self.context.check_store()
        yield self._runs(nodes, verb)

    def run(
        self,
        nodes: Wanted,
        *,
        wait: bool = True,
        force: bool = False,
        after: Sequence[str] = (),
        stop_at: int | None = None,
        from_step: int | None = None,
    ) -> Results:
        if from_step is not None:
            raise InputError(
                "A job that is restarted would go back to --from-step again. Go back here first, "
                "with --from-step N --stop-at N+1 and the same --store, then launch without it."
            )
        context, runs = self.context, self._runs(nodes, "run")
        context.force = force
        options, interrupts, plans = launch_options(runs), Interrupts(), runs.plans()
        runs.refuse_unworkable(plans)
        context.check_store()
        awaited = [find_awaited(text, context.cluster, context.store) for text in after]
        if any(plan.provisional for plan in plans):
            plans = runs.plans("trust")
        pending = [p for p in distinct(plans) if p.folder.status().state not in FINAL_STATES]
        explain_skipped(plans, pending, options)
        if pending:
            context.store.check_writable()
        jobs = [runs.make_job(plan, stop_at=stop_at) for plan in pending]
        for plan in pending:
            context.store.clear_stop_request(plan.id, made_before=options.launched)
        ended = see_through(context, jobs, awaited, interrupts, detach=not wait)
        ended.plans = {plan.run.label: plan for plan in plans}
        summaries = [runs.describe(p, status_after(p, ended.failures.get(p.id))) for p in plans]
        return launch_results(ended, summarized(plans, summaries), stop_at, wait)

    def plan(self, nodes: Wanted, *, show: bool = False) -> Results:
        runs, summaries, shown = self._runs(nodes, "plan"), list[NodeSummary](), []
        for plan in runs.plans():
            # A remote store may need credentials, and planning must work without them.
            status = plan.folder.status() if plan.folder.location.local else Status("planned")
            summary = runs.describe(plan, status) | {
                "problems": runs.obstacles(plan),
                "provisional": plan.provisional,
                "spec": plan.run.to_dict(),
                "inputs": plan.inputs,
            }
            if show:
                job = runs.make_job(plan, dry=True)
                shown.append(add_submission(summary, describe_submission(self.context, plan, job)))
            summaries.append(summary)
        problems = "\n".join(
            f"{run['name']}: {why}" for run in summaries for why in run["problems"]
        )
        text = "\n\n".join([*shown, results_table(summaries, problems)])
        return Results(nodes=summaries, text=text)

    def _runs(self, nodes: Wanted, verb: str) -> PinnedRuns:
        selection = nodes if isinstance(nodes, Selection) else Selection(nodes=())
        return PinnedRuns(self.context, selection, verb, self._checkout, self._arguments)
