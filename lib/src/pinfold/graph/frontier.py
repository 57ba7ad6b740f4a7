"""The nodes that wait for others, and their jobs as their inputs are made."""

import dataclasses
import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pinfold.graph.id_changes import History
from pinfold.graph.nodes import Graph
from pinfold.graph.planner import Effort
from pinfold.graph.plans import Choice, Plan, Waiting
from pinfold.graph.refusals import refuse_unworkable
from pinfold.graph.resolver import Resolver
from pinfold.graph.site import Site
from pinfold.graph.starting import Orders, is_unfinished, jobs_for, note_large_sources
from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.spec.job import Job
from pinfold.store.documents import Document
from pinfold.store.runs import NodeFolder

_log = logging.getLogger(__name__)


def final_effort(site: Site) -> Effort:
    """On a cluster, the worker checks a declared digest as it reads."""
    return "read" if site.cluster.is_this_machine else "trust"


class Frontier:
    def __init__(
        self, site: Site, resolver: Resolver, waiting: Iterable[str], orders: Orders
    ) -> None:
        self.waiting = list(waiting)
        self.failures: dict[str, str] = {}
        """By name, why a node got no job once its inputs were there."""
        self._site = site
        self._resolver = resolver
        self._orders = orders
        self._history = History(site)
        self._started: set[str] = set()

    @property
    def graph(self) -> Graph:
        return self._resolver.graph

    def folder(self, name: str) -> NodeFolder:
        """The one that a waiting node is known by."""
        return self._resolver.as_waiting(name).folder

    def advance(self, busy: Collection[str]) -> list[Job]:
        """`busy` holds the ids that have a job. One node's fault does not hold up the others."""
        jobs: list[Job] = []
        self._started |= set(busy)
        self._resolver.forget_hashes()
        for name in list(self.waiting):
            self._resolver.busy = {*busy, *(job.id for job in jobs)}
            if self._resolver.unmade(name):
                continue
            self.waiting.remove(name)
            try:
                jobs += [] if self.folder(name).stop_request.exists() else self._jobs_of(name)
            except (PinfoldError, OSError) as error:
                is_ours = isinstance(error, PinfoldError)
                self.failures[name] = str(error) if is_ours else describe_error(error)
                _log.error("error: %s", self.failures[name])
        self._resolver.busy = ()
        return jobs

    def _jobs_of(self, name: str) -> list[Job]:
        plan = self._resolver.plan(name, self._history if self._orders.reuse else None)
        if isinstance(plan, Waiting):
            raise PinfoldError(plan.problem)
        if isinstance(plan, Choice):
            end = "highest" if plan.node.highest else "lowest"
            _log.info("%s is %s, with the %s %s.", name, plan.winner, end, plan.node.metric)
            return []
        if plan.id in self._started:
            return []
        self._started.add(plan.id)
        if is_unfinished(plan, self._orders) and (
            self._orders.trains or not isinstance(plan, Plan)
        ):
            refuse_unworkable(self._site, [plan])
        note_large_sources(self._site, [plan])
        return jobs_for(self._site, [plan], self._orders, self._history)

    def to_dict(self) -> Document:
        folders = {name: str(one.location) for name, one in self._resolver.folders.items()}
        return {
            "graph": self.graph.to_dict(),
            "folders": folders,
            "waiting": self.waiting,
            "orders": dataclasses.asdict(self._orders),
        }

    @classmethod
    def from_dict(cls, site: Site, values: Mapping[str, Any]) -> "Frontier":
        graph = Graph.from_dict(values["graph"])
        resolver = Resolver(site, graph, final_effort(site), folders=values["folders"])
        return cls(site, resolver, values["waiting"], Orders(**values["orders"]))
