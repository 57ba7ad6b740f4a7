"""A run's checkpoints. `step-N` is the state after N updates, and counts once it has its marker."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from pinfold.spec.errors import InputError
from pinfold.store.checksums import faults_in, take_checksums
from pinfold.store.documents import UnreadableError, damaged, read_as, sealed, write_document
from pinfold.store.location import SHARDED_SCHEMES, Location
from pinfold.store.records import CheckpointMarker, Checksum, Checksums, CurveMark

_MARKER = "checkpoint.json"
_CHECKSUMS = "checksums.json"
_CHILDREN = "started-from"
PLANNED_READER = "planned"
"""The reader's id that protects a checkpoint for a node that has no id yet."""
_NAME = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class CheckpointShelf:
    folder: Location

    def steps(self) -> list[int]:
        matches = filter(None, map(_NAME.fullmatch, self.folder.names()))
        return sorted(int(m[1]) for m in matches if (self.folder / m[0] / _MARKER).exists())

    def choose(self, step: int | None) -> int:
        """Return the step asked for, or the latest. Raise if that checkpoint does not exist."""
        steps = self.steps()
        if not steps:
            raise InputError(f"There is no checkpoint in {self.folder}. Train the run first.")
        if step is not None and step not in steps:
            raise InputError(
                f"There is no checkpoint of step {step} in {self.folder}. "
                f"Choose from: {', '.join(map(str, steps))}."
            )
        return steps[-1] if step is None else step

    def at(self, step: int) -> Location:
        return self.folder / f"step-{step}"

    def weights_sha256(self, step: int) -> str:
        return self._marker(step)["weights_sha256"]

    def curve_mark(self, step: int) -> CurveMark | None:
        """Return where the run's metrics stood at this step, or None from an early harness."""
        return self._marker(step).get("curve")

    def _marker(self, step: int) -> CheckpointMarker:
        marker = read_as(CheckpointMarker, self.at(step) / _MARKER, must_be_sealed=True)
        if marker is None:
            raise damaged(self.at(step), f"it has no {_MARKER}")
        return marker

    def interim_steps(self) -> set[int]:
        """Return the steps of the checkpoints that stay only until there is a later one."""
        interim = set()
        for step in self.steps():
            with contextlib.suppress(UnreadableError):  # Damage is reported on loading.
                interim |= {step} if self._marker(step).get("interim") else set()
        return interim

    def writing(self, step: int) -> contextlib.AbstractContextManager[str | Path]:
        """Yield the folder or URL to write to, with no request to a bucket. Then call `commit`."""
        return self._direct(step) or self.at(step).building()

    def commit(
        self,
        step: int,
        weights_sha256: str,
        curve_mark: CurveMark | None = None,
        is_interim: bool = False,
    ) -> None:
        marker = {"step": step, "weights_sha256": weights_sha256, "curve": curve_mark}
        write_document(self.at(step) / _MARKER, sealed(marker | {"interim": is_interim}))

    def seal(self, step: int, before_writing: Callable[[], object] = lambda: None) -> None:
        """Write a checkpoint's checksums.

        This follows `commit`, so that the checkpoint counts while its files are being read back.
        """
        bookkeeping = (_MARKER, _CHECKSUMS, _CHILDREN, ".")
        names = [name for name in self.at(step).paths() if not name.startswith(bookkeeping)]
        files = take_checksums(self.at(step), names)
        before_writing()
        write_document(self.at(step) / _CHECKSUMS, sealed({"files": files}))

    def checksums(self, step: int) -> dict[str, Checksum]:
        """Return a checkpoint's checksums: none if its harness was early, or died before `seal`."""
        document = read_as(Checksums, self.at(step) / _CHECKSUMS, must_be_sealed=True)
        return document["files"] if document else {}

    @contextlib.contextmanager
    def loading(self, step: int) -> Iterator[str]:
        for name, why in faults_in(self.at(step), self.checksums(step)).items():
            earlier = [kept for kept in self.steps() if kept < step]
            other = f", or go back with --from-step {earlier[-1]}" if earlier else ""
            raise damaged(self.at(step), f"{name}: {why}", f"Restore it from a backup{other}.")
        with self._direct(step) or self.at(step).fetched() as source:
            yield str(source)

    def _direct(self, step: int) -> contextlib.AbstractContextManager[str] | None:
        url = str(self.at(step))
        return contextlib.nullcontext(url) if url.startswith(SHARDED_SCHEMES) else None

    def delete(self, step: int) -> None:
        # The marker goes first: a crash half way must not leave a checkpoint that looks whole.
        (self.at(step) / _MARKER).remove()
        self.at(step).remove()

    def prune(
        self,
        keep: int | None,
        good_step: int,
        milestones: Collection[int] = (),
        interim: Collection[int] = (),
    ) -> None:
        """Keep the latest few, and the last at or before `good_step`: later ones may prove bad."""
        steps = self.steps()
        last_good = max((step for step in steps if step <= good_step), default=None)
        lasting = [step for step in steps if step not in interim]
        kept = {*lasting[-(keep or 0) :], *steps[-1:], last_good, *milestones}
        for step in steps:
            if step not in kept and not self.is_protected(step):
                self.delete(step)

    def protect(self, step: int, child_id: str) -> None:
        write_document(self.at(step) / _CHILDREN / f"{child_id}.json", {})

    def is_protected(self, step: int) -> bool:
        """Return whether another run has started from this checkpoint."""
        return bool((self.at(step) / _CHILDREN).names())

    def readers(self, step: int) -> list[str]:
        """Return the ids of the nodes that have started from this checkpoint, or scored it."""
        names = (name.removesuffix(".json") for name in (self.at(step) / _CHILDREN).names())
        return [name for name in names if name != PLANNED_READER]

    def rewind(self, last_step: int) -> None:
        """Delete the checkpoints past a step, and whatever interrupted saves left behind."""
        steps = self.steps()
        for step in reversed(steps):
            if step > last_step:
                self.delete(step)
        for name in set(self.folder.names()) - {self.at(step).name for step in steps}:
            if _NAME.fullmatch(name.removesuffix(".partial")):
                (self.folder / name).remove()
