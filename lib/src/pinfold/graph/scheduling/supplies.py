"""What a job's worker is told to install before it starts the work."""

from collections.abc import Mapping
from typing import Any

from pinfold.backends.node_packages import index_settings
from pinfold.backends.profiles import package_caches
from pinfold.graph.context import LaunchContext
from pinfold.graph.planning.plans import AnyPlan
from pinfold.project.locks.lock import Lock
from pinfold.project.project import lock_file_of
from pinfold.store.supplies import SupplyOrder


def supply_order(
    context: LaunchContext, plan: AnyPlan, closure: Mapping[str, Any]
) -> SupplyOrder | None:
    """Return the order for a node's locked tools, environment and compiled lab packages, if any."""
    lock, node, cluster = context.lock, plan.node, context.cluster
    declared = {name for section in node.declarations.values() for name in section.tools or ()}
    tools = sorted(filter(lock.tool_providing, declared))
    imported = plan.imports.lab_packages if plan.imports else ()
    files = {name: context.lab.wheels[name].name for name in imported}
    compiled = {n: [f, closure["lab"][f]] for n, f in files.items() if not f.endswith("-any.whl")}
    if not (tools or compiled or node.second_environment):
        return None
    caches = package_caches(cluster, context.store)
    order = SupplyOrder(
        lock=str(Lock(lock.installers(compiled), entries=lock.entries | {"published": {}})),
        experiment=str(context.project.folder),
        tools=tools,
        compiled=compiled,
        store=str(plan.folder.store.location),
        caches=[str(cache.folder) for cache in caches],
        uv_settings=index_settings(lock, cluster).decode(),
    )
    if name := node.second_environment:
        text = context.modules.files[lock_file_of(name)].decode("utf-8-sig")
        order |= {"environment": name, "environment_lock": text}
    return order
