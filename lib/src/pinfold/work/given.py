"""What an artifact's function is given, on the worker's disk and held against the node's id."""

from pathlib import Path

from pinfold.data.files import require_unchanged
from pinfold.data.inputs import bring, is_linked, require_digest, restore_source
from pinfold.spec.artifact import Artifact
from pinfold.spec.job import ArtifactJob
from pinfold.store.runs import folder_of


class Given:
    def __init__(self, job: ArtifactJob, scratch: Path, left_alone: str = "") -> None:
        """`left_alone` names a source that the work reads in a way of its own."""
        self._job, self._folder = job, scratch / "inputs"
        self._sources = [name for name in job.artifact.sources if name != left_alone]
        self._linked: dict[str, str] = {}
        closure, store = job.header["closure"], folder_of(job).store
        self.inputs: dict[str, Path] = {}
        for name, path in (job.artifact.inputs or {}).items():
            stored = closure[f"inputs.{name}"]
            copy = self.inputs[name] = bring(path, store, stored, self._folder / name)
            if stored is None and is_linked(path):
                self._linked[name] = path
            else:
                require_digest(name, path, copy, job.inputs[f"inputs.{name}"])
        changes: dict[str, object] = {}
        for name in filter(closure.get, self._sources):
            copy = restore_source(store, closure[name], self._folder / f"{name}.copy")
            changes |= {f"{name}.path": str(copy), f"{name}.all_files": True}
        self.artifact: Artifact = job.artifact.override(changes)
        """On the store's copies of its sources, where it has any."""
        self.check()

    def check(self) -> None:
        """Also after the work: what is not a copy could have changed while it was read."""
        for name, path in self._linked.items():
            require_digest(name, path, None, self._job.inputs[f"inputs.{name}"])
        for name in self._sources:
            require_unchanged(self.artifact.sources[name], self._job.inputs[name])

    def in_users_terms(self, message: str) -> str:
        """Without the folders of the copies."""
        for name in self._sources:
            message = message.replace(f"{self._folder / name}.copy/", "")
        return message
