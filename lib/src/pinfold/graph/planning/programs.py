"""What a node's locked tools and its second environment add to its id, on every platform alike."""

from pinfold.graph.context import LaunchContext
from pinfold.project.locks.entries import LockedTool
from pinfold.project.packages.platforms import HERE
from pinfold.project.programs.conda import missing_platform
from pinfold.project.programs.environments import checked_lock_of
from pinfold.spec.declarations import LOCKED_TOOL
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.node import Node
from pinfold.store.documents import digest


def locked_tool_digest(context: LaunchContext, name: str) -> str | None:
    """Return the id's entry for a declared tool, or None if the lock does not have the tool."""
    if not (package := context.lock.tool_providing(name)):
        return None
    tool = context.lock.entries["tools"][package]
    return f"{LOCKED_TOOL}{package} {tool['version']} {_digest_of(context, package, tool)[:32]}"


def environment_digest(context: LaunchContext, node: Node) -> str:
    """Return the id's entry for a node's second environment, which counts as a whole."""
    name, environments = node.second_environment or "", context.lock.entries.get("environments", {})
    if name not in environments:
        choices = list_choices(name, environments) if environments else "It has none."
        raise InputError(
            f"{node.label}: the lock has no environment {brief(name)}. {choices} Describe a new "
            "one under [tool.pinfold.environments.NAME], and run `uv run pinfold lock`."
        )
    entry, platform = environments[name], _platform_of_workers(context)
    checked_lock_of(context.project.folder, name, entry)
    if lacking := entry["lacks"].get(platform):
        raise InputError(
            f"{node.label}: the environment {name} has no file of {', '.join(lacking)} for "
            f"{platform}. Run it elsewhere, or lock versions that have one."
        )
    python = entry["python"] and _digest_of(context, f"The Python of {name}", entry["python"])
    return digest([entry["sha256"], python])


def _digest_of(context: LaunchContext, name: str, tool: LockedTool) -> str:
    if (platform := _platform_of_workers(context)) not in tool["files"]:
        raise InputError(missing_platform(name, tool, platform))
    return digest({platform: sorted(files.values()) for platform, files in tool["files"].items()})


def _platform_of_workers(context: LaunchContext) -> str:
    """Return this machine's platform if workers run here or share its files, and else x86 Linux."""
    cluster = context.cluster
    is_like_here = cluster.is_this_machine or (cluster.sees_local_files and HERE.system == "linux")
    return HERE.name if is_like_here else "linux-x86_64"
