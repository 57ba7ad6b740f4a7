"""How a published result is planned. It has no job: planning it finds and checks its files."""

import dataclasses
from collections.abc import Iterator

from pinfold.analysis.artifacts import describe_artifact
from pinfold.analysis.summary import NodeSummary
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import NodeKind
from pinfold.graph.planning.id_changes import History
from pinfold.graph.planning.plans import Plan, Waiting
from pinfold.graph.planning.resolver import Resolver
from pinfold.nodes.published.spec import Published
from pinfold.project.locks.entries import Publication
from pinfold.project.project import monorepo_root
from pinfold.project.published.finding import ARCHIVED_RESULTS, find_published, store_of
from pinfold.spec.errors import InputError
from pinfold.store.runs import Status, Store, is_artifact


class PublishedKind(NodeKind[Published]):
    verb = "read"

    def plan(
        self, resolver: Resolver, name: str, node: Published, reusing: History | None
    ) -> Plan[Published]:
        publication = _locked(resolver.context, node)
        try:
            folder = find_published(publication, _stores(resolver, publication))
        except InputError as error:  # `status` and `stop` must still work.
            waiting = resolver.as_waiting(name)
            return dataclasses.replace(waiting, id=publication["id"], problem=str(error))
        return Plan(node=node, id=publication["id"], folder=folder)

    def preview(
        self, resolver: Resolver, name: str, waiting: Waiting[Published]
    ) -> Waiting[Published]:
        return waiting

    def describe(
        self, context: LaunchContext, plan: Plan[Published], status: Status
    ) -> NodeSummary:
        is_run = status.record and not is_artifact(status.record)
        header, state = {"name": plan.node.label, "id": plan.id}, status.state
        message = status.message if isinstance(plan, Waiting) else None
        return describe_artifact(header, plan.folder, Status(state, status.metrics, message)) | {
            "kind": "published",
            "path": str(plan.folder.location if is_run else plan.folder.output),
        }


def _locked(context: LaunchContext, node: Published) -> Publication:
    if publication := context.lock.entries.get("published", {}).get(node.result):
        return publication
    raise InputError(
        f"The lock does not say which version of {node.result} this experiment has. Run `uv run "
        "pinfold lock`. If the name is computed, first list it under [tool.pinfold], as "
        f'published = ["{node.result}"].'
    )


def _stores(resolver: Resolver, publication: Publication) -> Iterator[Store]:
    """Yield the stores that may have a result, and last the one that it was published in."""
    context = resolver.context
    if resolver.reads_store:
        yield context.store
    yield Store.open(str(context.project.folder / ARCHIVED_RESULTS))
    # An experiment from an earlier commit lies in the cache, while its store is in the monorepo.
    for near in filter(None, [context.store.location.local, context.project.folder]):
        if root := monorepo_root(near):
            yield store_of(publication, root)
    if not monorepo_root(context.project.folder):
        yield store_of(publication, context.project.folder)
