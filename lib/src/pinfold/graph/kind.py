"""The protocol that each kind of node implements.

Planning, scheduling and the back ends reach a node only through its kind, its `Node` and its `Job`.
A kind holds no state, and only a launcher imports it.
"""

import abc
import functools
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, cast

from pinfold.analysis.summary import NodeSummary
from pinfold.graph.context import LaunchContext
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.plans import Plan, Problems, Reading, Waiting
from pinfold.preflight.forecast import Forecast
from pinfold.project.ids.differences import Difference
from pinfold.spec.cluster import Cluster
from pinfold.spec.job import Job
from pinfold.spec.node import Node, needs_of
from pinfold.store.records import Closure, KindHeader, Record
from pinfold.store.runs import NodeFolder, Status, Store

if TYPE_CHECKING:
    from pinfold.graph.planning.id_changes import History
    from pinfold.graph.planning.resolver import Resolver


class NodeKind[N: Node](abc.ABC):
    """How the nodes of one kind are planned and described."""

    verb: ClassVar[str]
    """The word that `plan` prints for what a launch does with such a node."""

    def unmade_needs(self, resolver: "Resolver", node: N) -> list[str]:
        """Return the names of the unfinished nodes that this node depends on."""
        records = {need: resolver.ended_record(need) for need in needs_of(node)}
        return [need for need, record in records.items() if not record or record["state"] != "done"]

    @abc.abstractmethod
    def plan(self, resolver: "Resolver", name: str, node: N, reusing: "History | None") -> Plan[N]:
        """Give a node its id, once all of its dependencies have been made."""

    @abc.abstractmethod
    def preview(self, resolver: "Resolver", name: str, waiting: Waiting[N]) -> Waiting[N]:
        """Plan a waiting node as far as possible, and raise errors that no input could mend."""

    def load_code(self, context: LaunchContext, nodes: Sequence[N]) -> None:  # noqa: B027
        """Import and check any of the experiment's code that planning calls."""

    def expected_metrics(self, node: N) -> list[str] | None:
        """Return the metrics that the node will end with, or None if only its code can tell.

        A name that ends in `/...` stands for any metric under it.
        """
        return None

    @abc.abstractmethod
    def describe(self, context: LaunchContext, plan: Plan[N], status: Status) -> NodeSummary:
        """Return where a node stands, as `--json` gives it. The plan may be a `Waiting`."""

    def forecast(self, context: LaunchContext, plan: Plan[N], exact: bool) -> Forecast:
        """Return what `plan` adds to the node's description, such as its cost and `problems`."""
        return {}

    def notes(self, node: N) -> list[str]:
        """Return further lines that `plan` prints for a node."""
        return []


class JobKind[N: Node](NodeKind[N]):
    """How the nodes of a kind that has jobs are stored, checked and started."""

    # What a node has stored.

    @abc.abstractmethod
    def from_record(self, node: N, folder: NodeFolder, record: Record) -> Plan[N]:
        """Return the plan of a stored node, whatever options or edits have come since."""

    @abc.abstractmethod
    def header(self, plan: Plan[N]) -> KindHeader:
        """Return what this kind adds to the fields that every record starts with."""

    @abc.abstractmethod
    def has_ended(self, folder: NodeFolder, status: Status) -> bool:
        """Return whether a node needs no further job."""

    @abc.abstractmethod
    def is_intact(self, folder: NodeFolder, record: Record) -> bool:
        """Return whether a finished node still has every file that other nodes may read."""

    @abc.abstractmethod
    def output_path(self, resolver: "Resolver", reading: Reading) -> str:
        """Return the path that a reference to a finished node of this kind stands for."""

    # Checks before a job is made.

    def check_inputs(self, nodes: Sequence[N], may_download: bool) -> None:
        """Raise InputError for a model or a file that a job would refuse."""

    @abc.abstractmethod
    def problems(self, context: LaunchContext, node: N) -> Problems: ...

    def launch_problems(self, context: LaunchContext, node: N) -> list[str]:
        """Return the faults that matter only at launch, and that `plan` therefore leaves out."""
        return []

    def advice(
        self, context: LaunchContext, plan: Plan[N], earlier: Record, changes: Sequence[Difference]
    ) -> list[str]:
        """Return what the user could do instead of making a node whose id has changed."""
        return []

    # Starting.

    def is_unfinished(self, plan: Plan[N], options: LaunchOptions) -> bool:
        return not self.has_ended(plan.folder, plan.folder.status())

    @abc.abstractmethod
    def check_start(self, plan: Plan[N], options: LaunchOptions) -> None:
        """Raise if files from an earlier attempt keep the node from starting."""

    def prepare(
        self, context: LaunchContext, plans: Sequence[Plan[N]], options: LaunchOptions
    ) -> None:
        """Do the launcher's share of the work for these nodes, before any of them starts."""

    @abc.abstractmethod
    def cluster_for(self, context: LaunchContext, node: N) -> Cluster:
        """Return the cluster's profile, cut down to what the node asks for."""

    def cluster_of(self, context: LaunchContext, job: Job) -> Cluster:
        """Return the cluster's profile, cut down to what a job was planned for."""
        return self.cluster_for(context, cast(N, job.node))

    @abc.abstractmethod
    def store_inputs(self, store: Store | None, node: N, secrets: dict[str, str]) -> Closure:
        """Copy a node's small inputs into the store, and return their part of its closure."""

    @abc.abstractmethod
    def make_job(
        self,
        context: LaunchContext,
        plan: Plan[N],
        options: LaunchOptions | None = None,
        dry: bool = False,
    ) -> Job:
        """Return a node's job, and put its closure into the store unless it is `dry`."""

    def protect_inputs(self, plan: Plan[N]) -> None:
        """Keep the checkpoints that a node is about to read from being pruned."""

    def repairs(self, context: LaunchContext, plan: Plan[N]) -> list[Job]:
        """Return the jobs that rebuild the files that a finished node has lost."""
        return []

    def follow_up(self, job: Job) -> Job | None:
        """Return the job for any work that a job with `has_follow_up` has left undone."""
        return None

    def can_overlap(self, cluster: Cluster, ending: Job, phase: str, waiting: Job) -> bool:
        """Return whether the waiting job may start here while the ending job is in this phase.

        The scheduler asks only if it would otherwise wait, and once for each phase and pair.
        """
        return False


def kind_of(node: Node | type[Node]) -> NodeKind[Any]:
    return cast(NodeKind[Any], _load(node.kind))


def job_kind_of(node: Node | type[Node]) -> JobKind[Any]:
    """Return the kind of a node that `has_job`."""
    return cast(JobKind[Any], _load(node.kind))


def by_kind[T](items: Iterable[T], node_of: Callable[[T], Node]) -> dict[JobKind[Any], list[T]]:
    """Group nodes, or their plans, so that a kind can share work among them."""
    groups: dict[JobKind[Any], list[T]] = {}
    for item in items:
        groups.setdefault(job_kind_of(node_of(item)), []).append(item)
    return groups


def cluster_for(context: LaunchContext, node: Node) -> Cluster:
    return job_kind_of(node).cluster_for(context, node)


@functools.cache
def _load(component: str) -> object:
    return pkgutil.resolve_name(component)()
