"""An experiment's graph from Python: what `launch.py` does, with no command line."""

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from pinfold.backends import close_backends
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.graph import Graph, collect
from pinfold.graph.planning.plans import AnyPlan, workable_among
from pinfold.graph.planning.resolver import Resolver
from pinfold.graph.scheduling.executor import launch
from pinfold.graph.scheduling.logs import ASK_SCHEDULER_SECONDS, FOLLOW_SECONDS, read_logs
from pinfold.graph.scheduling.stopping import is_under_way, stop_nodes
from pinfold.graph.site import Site
from pinfold.project.project import Project
from pinfold.spec.errors import InputError, PinfoldError, brief
from pinfold.spec.node import Node
from pinfold.store.cache import adopt_archived_cache
from pinfold.workspace.forecast import forecast
from pinfold.workspace.results import Results, results_of, with_scores

Nodes = Node | Iterable[Node]


class Workspace:
    """Each call takes the nodes that are wanted, and reads the experiment's files afresh.

    `placement` overrides the cluster's profile, as in `nodes=4` or `max_runs=2`.
    """

    def __init__(
        self,
        folder: str | Path = ".",
        *,
        store: str | Path | None = None,
        cluster: str | Path = "local",
        **placement: object,
    ) -> None:
        self._folder = Path(folder).expanduser().resolve()
        self._store = None if store is None else os.fspath(store)
        self._cluster = os.fspath(cluster)
        self._placement = placement
        self._launched: dict[str, AnyPlan] = {}
        """By name. An edit since then has given the node another id, and its job goes on."""
        self._store = str(self._site().store.location)  # Wherever the working folder goes.

    def plan(self, nodes: Nodes) -> Results:
        with self._opened(nodes) as (site, graph):
            return forecast(site, graph)[1]

    def run(
        self, nodes: Nodes, *, wait: bool = True, reuse: bool = False, force: bool = False
    ) -> Results:
        """A node that fails is in the results. Without `wait`, they go on in the background."""
        return self._launch(nodes, LaunchOptions(time.time(), reuse=reuse), wait, force)

    def prepare(self, nodes: Nodes) -> Results:
        """Builds what the runs need, tokens included, and trains nothing."""
        return self._launch(nodes, LaunchOptions(time.time(), trains=False), True, False)

    def status(self, nodes: Nodes) -> Results:
        with self._opened(nodes) as (site, graph):
            return results_of(site, _look_up(site, graph))

    def wait(self, nodes: Nodes, timeout: float | None = None) -> Results:
        """Until none is running or waiting to start, or TimeoutError after `timeout` seconds."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with self._opened(nodes) as (site, graph):
            site.check_store()
            is_here = site.store.location.local and not site.cluster.has_queue
            resolver, idle_looks = Resolver(site, graph, "recall"), 0
            # Twice, since a launcher may be between one node's end and the next one's start.
            while idle_looks < 2:
                plans = resolver.plan_all()
                known = [*plans.values(), *map(resolver.as_waiting, graph.nodes)]
                known += filter(None, map(self._launched.get, graph.nodes))
                if not any(map(is_under_way, known)):
                    idle_looks += 1
                    continue
                if time.monotonic() > deadline:
                    raise TimeoutError(f"The nodes are still under way after {timeout} s.")
                idle_looks = 0
                time.sleep(FOLLOW_SECONDS if is_here else ASK_SCHEDULER_SECONDS)
            return with_scores(results_of(site, plans), plans.values())

    def stop(self, nodes: Nodes) -> Results:
        """A run saves a checkpoint first. A function starts over when it is launched again."""
        with self._opened(nodes) as (site, graph):
            plans = _look_up(site, graph)
            stop_nodes(site, list(plans.values()))
            return results_of(site, plans)

    def logs(self, node: Node) -> str:
        """Of its latest attempt."""
        if not (isinstance(node, Node) and node.has_job):
            raise InputError(f"logs takes one run or one artifact, not {brief(node)}.")
        with self._opened(node) as (site, graph):
            found = workable_among([_look_up(site, graph)[node.label]])
            if not found or not found[0].folder.read_record():
                raise InputError(f"{node.label} has no log. Run it first.")
            return "".join(read_logs(found[0]))

    def _launch(self, nodes: Nodes, orders: LaunchOptions, wait: bool, force: bool) -> Results:
        with self._opened(nodes) as (site, graph):
            site.force = force
            site.install_accelerator()
            ended = launch(site, graph, orders, detach=not wait)
            self._launched |= ended.plans
            if ended.is_interrupted:
                raise KeyboardInterrupt
            results = results_of(site, ended.plans, ended.failures)
            results = with_scores(results, ended.plans.values())
        launcher = {"launcher": ended.launcher} if ended.launcher else {}
        return dataclasses.replace(results, extra=results.extra | launcher)

    def _site(self) -> Site:
        return Site.open(Project.load(self._folder), self._cluster, self._store, self._placement)

    @contextlib.contextmanager
    def _opened(self, nodes: Nodes) -> Iterator[tuple[Site, Graph]]:
        site = self._site()
        adopt_archived_cache(self._folder)
        if site.check_environment():
            raise PinfoldError(
                "Packages that differed from the lock were replaced. Restart Python."
            )
        if str(self._folder) not in sys.path:  # A torch task is imported by its module's name.
            sys.path.append(str(self._folder))
        try:
            yield site, Graph.of(*collect(nodes), site.project.name)
        finally:
            close_backends()


def _look_up(site: Site, graph: Graph) -> dict[str, AnyPlan]:
    site.check_store()
    return Resolver(site, graph, "recall").plan_all()
