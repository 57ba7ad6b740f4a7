"""The nodes that wait for others, and their jobs as their inputs are made."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from pinfold.backends.submitting import live_status
from pinfold.graph.planning.graph import Graph
from pinfold.graph.planning.id_changes import History
from pinfold.graph.planning.plans import AnyPlan, Choice, Plan, TokensPlan, Waiting, tokenizing_of
from pinfold.graph.planning.refusals import refuse, refuse_unworkable
from pinfold.graph.planning.resolver import Resolver
from pinfold.graph.scheduling.jobs import make_job
from pinfold.graph.scheduling.starting import (
    LaunchOptions,
    check_model,
    is_unfinished,
    jobs_for,
    lacks_tokens,
    note_large_sources,
)
from pinfold.graph.site import Site
from pinfold.nodes.train.plan.planning import Effort
from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.checks import storage_problems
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
        self, site: Site, resolver: Resolver, waiting: Iterable[str], options: LaunchOptions
    ) -> None:
        self.waiting = list(waiting)
        self.failures: dict[str, str] = {}
        """By name, why a node got no job once its inputs were there."""
        self._site = site
        self._resolver = resolver
        self._options = options
        self._history = History(site)
        self._started: set[str] = set()
        self._tokenizing: dict[str, list[str]] = {}
        """By the id of each such job that was started, the digests of its sources."""

    @property
    def graph(self) -> Graph:
        return self._resolver.graph

    def folder(self, name: str) -> NodeFolder:
        """The one that a waiting node is known by."""
        return self._resolver.folders.get(name) or self._resolver.as_waiting(name).folder

    def advance(self, busy: Callable[[], Collection[str]], with_runs: bool = True) -> Iterator[Job]:
        """Yield the jobs of the nodes whose inputs are made. One's fault holds up no other.

        `busy` returns the ids that have a job, among them those just yielded. A run's data may take
        hours to tokenize, and meanwhile this is called again, without runs.
        """
        self._started |= set(busy())
        self._resolver.forget_hashes()
        before = self._resolver.busy
        for name in list(self.waiting):
            if name not in self.waiting or (
                not with_runs and isinstance(self.graph.nodes[name], Run)
            ):
                continue
            self._resolver.busy = busy()
            if self._resolver.unmade(name):
                continue
            try:
                jobs = self._jobs_of(name)
            except (PinfoldError, OSError) as error:
                self.waiting = [other for other in self.waiting if other != name]
                is_ours = isinstance(error, PinfoldError)
                self.failures[name] = str(error) if is_ours else describe_error(error)
                _log.error("error: %s", self.failures[name])
            else:
                yield from jobs
        self._resolver.busy = before

    def _jobs_of(self, name: str) -> list[Job]:
        folders = (self._resolver.as_waiting(name).folder, self.folder(name))
        if any(folder.stop_request.exists() for folder in folders):
            self.waiting.remove(name)
            return []
        plan = self._resolver.plan(name, self._history if self._options.reuse else None)
        if (tokens := tokenizing_of(plan)) and (
            tokens.id in self._resolver.busy or lacks_tokens(self._site, plan, self._options)
        ):
            plan.folder.store.clear_stop_request(plan.id, made_before=self._options.launched)
            return self._tokenize(name, plan, tokens)
        try:
            return self._jobs_for_planned(name, plan)
        finally:
            self.waiting.remove(name)  # Only now: while its data is tokenized, it still waits.

    def _jobs_for_planned(self, name: str, plan: AnyPlan) -> list[Job]:
        if isinstance(plan, Waiting):
            raise PinfoldError(plan.problem)
        if isinstance(plan, Choice):
            end = "highest" if plan.node.highest else "lowest"
            _log.info("%s is %s, with the %s %s.", name, plan.winner, end, plan.node.metric)
            return []
        if plan.id in self._started:
            return []
        self._started.add(plan.id)
        if is_unfinished(plan, self._options) and (
            self._options.trains or not isinstance(plan, Plan)
        ):
            refuse_unworkable(self._site, [plan])
        note_large_sources(self._site, [plan])
        return jobs_for(self._site, [plan], self._options, self._history)

    def _tokenize(self, name: str, plan: AnyPlan, tokens: TokensPlan) -> list[Job]:
        """The run goes on waiting. Jobs on one source take turns, so that it is tokenized once."""
        site, sources = self._site, [tokens.inputs[split] for split in tokens.large]
        if any(set(sources) & set(self._tokenizing.get(one, ())) for one in self._resolver.busy):
            return []
        state = live_status(tokens.folder).state if tokens.id in self._tokenizing else None
        if state == "done":
            raise PinfoldError(
                f"{tokens.node.name} has ended, and its tokens are not in the store. Launch again. "
                "If that fails too, this environment differs from the lock that the nodes install."
            )
        if state not in (None, "running"):  # It has failed or was stopped, and says so itself.
            self.waiting.remove(name)
            return []
        if self._options.trains:
            refuse_unworkable(site, [plan])
        cluster = site.cluster_for(tokens.node)
        refuse(site, tokens.node, [], [*storage_problems(tokens.run, cluster, site.store)])
        check_model(tokens.run)
        note_large_sources(site, [tokens])
        site.store.check_writable()
        job = make_job(site, tokens)
        tokens.folder.store.clear_stop_request(tokens.id, made_before=self._options.launched)
        self._tokenizing[tokens.id] = sources
        return [job]

    def to_dict(self) -> Document:
        folders = {name: str(one.location) for name, one in self._resolver.folders.items()}
        return {
            "graph": self.graph.to_dict(),
            "folders": folders,
            "waiting": self.waiting,
            "tokenizing": self._tokenizing,
            "options": dataclasses.asdict(self._options),
        }

    @classmethod
    def from_dict(cls, site: Site, values: Mapping[str, Any]) -> "Frontier":
        graph = Graph.from_dict(values["graph"])
        resolver = Resolver(site, graph, final_effort(site), folders=values["folders"])
        frontier = cls(site, resolver, values["waiting"], LaunchOptions(**values["options"]))
        frontier._tokenizing = values["tokenizing"]
        return frontier
