"""What a lock fixes beside packages from an index. It holds these entries as JSON, in comments."""

from typing import Literal, NotRequired, TypedDict

from pinfold.store.records import Row


class LabPin(TypedDict):
    """One of the lab's own packages, at a commit."""

    path: str
    """The package's folder, from the root of the repository."""
    rev: str
    tree: str
    build: NotRequired[list[str]]
    """The exact versions of what builds the package. The manifest's copy of the pin lacks this."""


class LockedTool(TypedDict):
    """A conda package, solved by itself so that no other tool can change it."""

    wanted: str
    """The versions that the manifest allows."""
    channels: list[str]
    version: str
    programs: list[str]
    files: dict[str, dict[str, str]]
    """The conda files to install on each platform.

    Each platform's name maps a file's path, `CHANNEL/SUBDIR/NAME`, to the file's hash.
    """


class LockedEnvironment(TypedDict):
    """A second environment. Its packages are in a lock file of their own."""

    dependencies: list[str]
    """The requirements that the manifest states."""
    python: LockedTool | None
    """The environment's own Python, or None if it has the experiment's."""
    sha256: str
    """The `Lock.sha256` of its packages."""
    lacks: dict[str, list[str]]
    """The packages of which the index has no file, for each platform that has any such."""


class Ancestor(TypedDict):
    id: str
    name: str
    experiment: str | None
    harness: str | None
    needs: list[str]
    """The ids of the nodes that it read."""


class Publication(TypedDict):
    """One version of a published result, as `pinfold publish` writes it."""

    name: str
    """The name that others use, as `EXPERIMENT/NAME`."""
    node: str
    """The node's name in its own experiment."""
    id: str
    kind: Literal["run", "artifact"]
    store: str
    """The store's URL, or its path from the root of the repository."""
    hashes: dict[str, str]
    """The digest of each folder that others may read: `out`, or a run's exports."""
    weights_sha256: str | None
    scale: str | None
    arguments: list[str]
    """The options with which the experiment's launcher makes the node."""
    cluster: str | None
    """The profile that it was made with: a name, or a path from the root of the repository."""
    commit: str | None
    """A commit that has the experiment as it was. None if it had uncommitted changes."""

    # A lock's copy lacks these two.
    final: NotRequired[Row]
    lineage: NotRequired[list[Ancestor]]
    """The node's ancestors and then the node, each after those that it read."""


class Entries(TypedDict, total=False):
    lab: dict[str, LabPin]
    tools: dict[str, LockedTool]
    environments: dict[str, LockedEnvironment]
    published: dict[str, Publication]
