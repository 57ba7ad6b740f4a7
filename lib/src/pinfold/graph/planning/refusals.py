"""What keeps a node from working where it is sent, found before anything is started."""

import logging
import os
from collections.abc import Iterable

from pinfold.backends import backend_for
from pinfold.backends.profiles import declared_secrets, uses_s3
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import by_kind, job_kind_of
from pinfold.graph.planning.plans import AnyPlan, Waiting
from pinfold.spec.errors import InputError
from pinfold.spec.node import Node
from pinfold.store.credentials import credentials_problem

_log = logging.getLogger(__name__)


def raise_problems(plans: Iterable[AnyPlan]) -> None:
    for plan in plans:
        if isinstance(plan, Waiting) and plan.problem:
            raise InputError(plan.problem)


def load_code(context: LaunchContext, nodes: Iterable[Node]) -> None:
    """Import and check any of the experiment's code that the planning of these nodes calls."""
    for kind, alike in by_kind(nodes, lambda node: node).items():
        kind.load_code(context, alike)


def check_inputs(plans: Iterable[AnyPlan], may_download: bool) -> None:
    sized = [plan.sized for plan in plans if plan.sized]
    for kind, alike in by_kind(sized, lambda node: node).items():
        kind.check_inputs(alike, may_download)


def refuse_unworkable(context: LaunchContext, plans: Iterable[AnyPlan]) -> None:
    """Refuse a node that cannot work, with every reason that needs no server."""
    for node in filter(None, (plan.sized for plan in plans)):
        kind = job_kind_of(node)
        refuse(context, node, *kind.problems(context, node))
        kind.check_inputs([node], may_download=True)


def refuse(context: LaunchContext, node: Node, doubts: list[str], faults: list[str]) -> None:
    """Raise InputError for any doubt or fault, or if the launch lacks a credential or a tool."""
    problems = faults + _missing_here(context, node)
    if doubts and not context.force:
        problems = [*doubts[:-1], f"{doubts[-1]} Pass --force to try all the same.", *problems]
    if problems:
        where = f"on {context.cluster.name}" if context.cluster.has_queue else "here"
        raise InputError(f"{node.label} cannot run {where}. " + "\n".join(problems))


def _missing_here(context: LaunchContext, node: Node) -> list[str]:
    """Return a message for each missing credential or tool. These matter only at launch."""
    cluster = context.cluster
    problems = job_kind_of(node).launch_problems(context, node)
    has_keys = cluster.has_own_secrets or (
        cluster.sends_secrets and os.environ.get("AWS_ACCESS_KEY_ID")
    )
    stores = [str(context.store.location), cluster.packages or ""]
    named = (
        [cluster.secrets, declared_secrets(cluster, node)] if cluster.sends_secrets else [(), ()]
    )
    of_profile, of_node = ([name for name in names if not os.environ.get(name)] for names in named)
    if of_profile:
        problems.append(
            f"The cluster profile names secrets that are not set: export {', '.join(of_profile)}."
        )
    elif of_node:
        problems.append(f"It declares secrets that are not set: export {', '.join(of_node)}.")
    elif lacking := [*filter(None, map(credentials_problem, stores))]:
        problems.append(lacking[0])
    elif uses_s3(node, context.store) and not (cluster.sees_local_files or has_keys):
        why = (
            "AWS_ACCESS_KEY_ID is unset" if cluster.sends_secrets else "the profile has no secrets"
        )
        _log.warning("warning: %s, so nodes need S3 access of their own.", why)
    return [*problems, *backend_for(cluster).problems()]
