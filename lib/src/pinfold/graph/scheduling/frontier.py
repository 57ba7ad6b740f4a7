"""The nodes that wait for others, and their jobs as their inputs are made."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from pinfold.backends.submitting import live_status
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import job_kind_of, kind_of
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.graph import Graph
from pinfold.graph.planning.hashing import Effort
from pinfold.graph.planning.id_changes import History
from pinfold.graph.planning.plans import AnyPlan, Preparation, Waiting
from pinfold.graph.planning.refusals import refuse, refuse_unworkable
from pinfold.graph.planning.resolver import Resolver
from pinfold.graph.scheduling.handover import pickled, unpickled
from pinfold.graph.scheduling.starting import (
    is_unfinished,
    jobs_for,
    lacks_preparation,
    note_large_sources,
)
from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.spec.job import Job
from pinfold.store.runs import NodeFolder

_log = logging.getLogger(__name__)


def final_effort(context: LaunchContext) -> Effort:
    """Return how thoroughly a launch hashes large sources.

    On a cluster a declared digest is trusted, because the worker checks it as it reads.
    """
    return "read" if context.cluster.is_this_machine else "trust"


class Frontier:
    def __init__(
        self,
        context: LaunchContext,
        resolver: Resolver,
        waiting: Iterable[str],
        options: LaunchOptions,
    ) -> None:
        self.waiting = list(waiting)
        self.failures: dict[str, str] = {}
        """Why each node got no job once its inputs were there, by name."""
        self._context = context
        self._resolver = resolver
        self._options = options
        self._history = History(context)
        self._started: set[str] = set()
        self._met = set(resolver.graph.nodes)
        """The names of the nodes that have been planned, or put on the waiting list."""
        self._preparing: dict[str, list[str]] = {}
        """The `shared_work` of each preparation that has been started, by its id."""

    @property
    def graph(self) -> Graph:
        return self._resolver.graph

    def plans(self) -> list[AnyPlan]:
        """Return the plans that this process has made, with one for each node that it refused."""
        resolver, refused = self._resolver, []
        for name, why in self.failures.items():
            waiting = dataclasses.replace(resolver.as_waiting(name), problem=why)
            grows = waiting.node.grows
            refused.append(
                kind_of(waiting.node).preview(resolver, name, waiting) if grows else waiting
            )
        return [*resolver.plans.values(), *refused]

    def folder(self, name: str) -> NodeFolder:
        """Return the folder that a waiting node is known by."""
        return self._resolver.folders.get(name) or self._resolver.as_waiting(name).folder

    def advance(self, busy: Callable[[], Collection[str]], with_runs: bool = True) -> Iterator[Job]:
        """Yield the jobs of the nodes whose inputs are made. One node's error holds up no other.

        `busy` returns the ids that have a job, among them those just yielded. A run's data may take
        hours to tokenize, and meanwhile this is called again, without runs.
        """
        self._started |= set(busy())
        self._resolver.forget_hashes()
        busy_before = self._resolver.busy
        while True:
            waiting_before = list(self.waiting)
            for name in waiting_before:
                if name in self.waiting and (with_runs or not self.graph.nodes[name].trains):
                    self._resolver.busy = busy()
                    yield from self._advance_node(name)
            # A round may have added nodes, or may have finished in an earlier launch.
            if self.waiting == waiting_before or not self.graph.can_grow:
                break
        self._resolver.busy = busy_before

    def _advance_node(self, name: str) -> list[Job]:
        try:
            grows = self.graph.nodes[name].grows
            if not grows and self._resolver.unmade(name):
                return []
            if self._is_stopped(name):
                self.waiting.remove(name)
                return []
            return [] if grows and self._grow(name) else self._jobs_of(name)
        except (PinfoldError, OSError) as error:
            self.waiting = [other for other in self.waiting if other != name]
            is_expected = isinstance(error, PinfoldError)
            self.failures[name] = str(error) if is_expected else describe_error(error)
            _log.error("error: %s", self.failures[name])
            return []

    def _is_stopped(self, name: str) -> bool:
        folders = (self._resolver.as_waiting(name).folder, self.folder(name))
        return any(folder.stop_request.exists() for folder in folders)

    def _grow(self, name: str) -> bool:
        """Put a growing node's next round ahead of it in the list. Return whether it has one."""
        self._resolver.grow(name)
        added = [other for other in self.graph.nodes if other not in self._met]
        self._met.update(added)
        position = self.waiting.index(name)
        self.waiting[position:position] = added
        for placeholder in map(self._resolver.as_waiting, added):
            store = placeholder.folder.store
            store.clear_stop_request(placeholder.id, made_before=self._options.launched)
        return bool(self._resolver.unmade(name))

    def _jobs_of(self, name: str) -> list[Job]:
        plan = self._resolver.plan(name, self._history if self._options.reuse else None)
        if (preparation := plan.preparation) and (
            preparation.id in self._resolver.busy
            or lacks_preparation(self._context, plan, self._options)
        ):
            plan.folder.store.clear_stop_request(plan.id, made_before=self._options.launched)
            return self._prepare(name, plan, preparation)
        try:
            return self._jobs_for_planned(name, plan)
        finally:
            self.waiting.remove(name)  # Last, since it still waits while its data is tokenized.

    def _jobs_for_planned(self, name: str, plan: AnyPlan) -> list[Job]:
        if isinstance(plan, Waiting):
            raise PinfoldError(plan.problem)
        if not plan.node.has_job:
            if plan.outcome:
                _log.info("%s", plan.outcome)
            return []
        if plan.id in self._started:
            return []
        self._started.add(plan.id)
        if is_unfinished(plan, self._options) and (self._options.trains or not plan.node.trains):
            refuse_unworkable(self._context, [plan])
        note_large_sources(self._context, [plan])
        return jobs_for(self._context, [plan], self._options, self._history)

    def _prepare(self, name: str, plan: AnyPlan, preparation: Preparation) -> list[Job]:
        """Return the job of a node's preparation, if it is due. The node goes on waiting."""
        context, work, ahead = self._context, set(preparation.shared_work), preparation.node
        if any(work & set(self._preparing.get(busy, ())) for busy in self._resolver.busy):
            return []
        was_started = preparation.id in self._preparing
        state = live_status(preparation.folder).state if was_started else None
        if state == "done":
            raise PinfoldError(
                f"{ahead.name} has ended, and its tokens are not in the store. Launch again. "
                "If that fails too, this environment differs from the lock that the nodes install."
            )
        if state not in (None, "running"):  # It has failed or was stopped, and says so itself.
            self.waiting.remove(name)
            return []
        if self._options.trains:
            refuse_unworkable(context, [plan])
        refuse(context, ahead, *preparation.problems(context))
        preparation.check()
        note_large_sources(context, [preparation])
        context.store.check_writable()
        job = job_kind_of(ahead).make_job(context, preparation)
        store = preparation.folder.store
        store.clear_stop_request(preparation.id, made_before=self._options.launched)
        self._preparing[preparation.id] = preparation.shared_work
        return [job]

    def to_dict(self) -> Mapping[str, object]:
        folders = {name: str(folder.location) for name, folder in self._resolver.folders.items()}
        return {
            "graph": pickled(self.graph),
            "folders": folders,
            "waiting": self.waiting,
            "preparing": self._preparing,
            "options": dataclasses.asdict(self._options),
        }

    @classmethod
    def from_dict(cls, context: LaunchContext, values: Mapping[str, Any]) -> "Frontier":
        graph = unpickled(values["graph"])
        resolver = Resolver(context, graph, final_effort(context), folders=values["folders"])
        for name in values["folders"]:
            if name in graph.nodes and graph.nodes[name].grows:
                resolver.growth_of(name)  # Later checks need to know its candidates.
        frontier = cls(context, resolver, values["waiting"], LaunchOptions(**values["options"]))
        frontier._preparing = values["preparing"]
        return frontier
