"""The inputs of a node's functions, fetched to the worker's disk and checked against its id."""

from pathlib import Path

from pinfold.data.sources.files import require_unchanged
from pinfold.data.sources.inputs import (
    bring,
    is_linked,
    readable_with,
    require_digest,
    restore_source,
)
from pinfold.nodes.function.spec import Artifact, ArtifactJob
from pinfold.spec.declarations import key_of, split_key
from pinfold.spec.job import Job
from pinfold.store.runs import folder_of


class LocalInputs:
    """The declared inputs of a node's functions, as copies or links in a folder."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._digests = job.inputs
        self._linked: dict[str, str] = {}
        self._node_class = type(job.node)
        self.paths: dict[str, str] = {}
        """The local path of each input, by the name of its setting."""
        closure, store = job.header["closure"], folder_of(job).store
        for setting, path in job.node.declared_inputs.items():
            key = key_of(setting)
            copy = bring(path, store, closure[key], folder / key.removeprefix("inputs."))
            self.paths[setting] = str(copy)
            if closure[key] is None and is_linked(path):
                self._linked[key] = path
            else:
                require_digest(split_key(self._node_class, key)[1], path, copy, self._digests[key])
        self.check()

    def check(self) -> None:
        """Raise if a linked input differs from its digest in the id.

        This is called after the work too: what is not a copy could have changed while it was read.
        """
        for key, path in self._linked.items():
            require_digest(split_key(self._node_class, key)[1], path, None, self._digests[key])


def readable_for(inputs: dict[str, str] | None) -> list[str]:
    """Return what a function with these local inputs may read. Its own folders come first."""
    paths = list((inputs or {}).values())
    # Each input has a folder to itself, which code may list to find a single file's neighbours.
    folders = [str(Path(path).parent) for path in paths]
    return [*folders, *(readable for path in paths for readable in readable_with(path))]


class Given:
    """An artifact's inputs and sources."""

    def __init__(self, job: ArtifactJob, scratch: Path, left_alone: str = "") -> None:
        """Fetch and check all but `left_alone`, a source that the work reads in its own way."""
        self._job, self._folder = job, scratch / "inputs"
        self._sources = [name for name in job.artifact.sources if name != left_alone]
        self._inputs = LocalInputs(job, self._folder)
        closure, store = job.header["closure"], folder_of(job).store
        changes: dict[str, object] = dict(self._inputs.paths)
        for name in filter(closure.get, self._sources):
            copy = restore_source(store, closure[name], self._folder / f"{name}.copy")
            changes |= {f"{name}.path": str(copy), f"{name}.all_files": True}
        self.artifact: Artifact = job.artifact.override(changes)
        """The artifact, pointed at its local inputs and at any stored copies of its sources."""
        self._check_sources()

    def check(self) -> None:
        self._inputs.check()
        self._check_sources()

    def _check_sources(self) -> None:
        for name in self._sources:
            require_unchanged(self.artifact.sources[name], self._job.inputs[name])

    def in_users_terms(self, message: str) -> str:
        """Return a message without the folders of the local copies in its paths."""
        for name in self._sources:
            message = message.replace(f"{self._folder / name}.copy/", "")
        return message
