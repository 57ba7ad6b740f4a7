"""The work that maps and tokenizing share: making the listed shards, and then one last step."""

import abc
import contextlib
import dataclasses
import functools
import json
import logging
import sys
import time
from pathlib import Path
from typing import ClassVar

from pinfold.data.shards.pool import Advance, ShardError, make_shards
from pinfold.data.shards.shelf import ListedSource, Recipe, Todo
from pinfold.data.sources.files import DataFile
from pinfold.data.sources.parts import Part
from pinfold.guard.reports import denial_notice
from pinfold.nodes.map.spec import ShardJob
from pinfold.runner.failures import explain
from pinfold.spec.errors import PinfoldError
from pinfold.store.location import Location
from pinfold.store.objects import fetch_files, read_object
from pinfold.store.records import FinalFields
from pinfold.store.runs import Store, folder_of
from pinfold.store.tasks import Report, TaskBoard
from pinfold.worker.leader import Ending, WorkContext
from pinfold.worker.ranks import Ranks
from pinfold.worker.stopping import Stop

_SIGNAL_SECONDS = 2.0
"""How long to wait for the worker's own stop signal after a process of the pool has died.

A scheduler signals all of a job's processes, and the pool may be the first to go.
"""
_log = logging.getLogger(__name__)


class _InterruptedError(Exception):
    pass


class Sharded(abc.ABC):
    """The work of a job that makes the shards of its sources, which it knows by name."""

    in_process_bytes: ClassVar[int] = -1
    """The most bytes that the worker processes itself, which is faster than starting a pool."""

    def __init__(self, job: ShardJob, scratch: Path) -> None:
        self._job, self._scratch = job, scratch
        self._folder, self._home = folder_of(job), Store.open(job.store).shared_cache
        self._board, self._task, self._stop = TaskBoard.of(job), 0, Stop()
        self._failure: Exception | None = None
        self._copies = functools.cache(self._fetch_copies)
        self._started, self._posted = time.monotonic(), float("-inf")

    @abc.abstractmethod
    def has_finished(self, attempt: WorkContext) -> bool: ...

    @abc.abstractmethod
    def _recipe(self, name: str) -> Recipe: ...

    @abc.abstractmethod
    def _finish(self, attempt: WorkContext) -> FinalFields:
        """Make any shard that is still missing, and return the fields for the record."""

    def follow(self, ranks: Ranks) -> None:
        raise PinfoldError("Shards are made by tasks that are no gang.")

    def do_share(self, task: int, stop: Stop) -> bool:
        self._task, self._stop = task, stop
        try:
            count = self._make_share(task, self._job.placement.tasks or 1)
        except _InterruptedError:
            return True
        except Exception as error:
            self._failure = error
            stop.wait(_SIGNAL_SECONDS if isinstance(error, ChildProcessError) else 0)
            _log.error("%s", explain(error, self._job.secrets))
            return False
        self._post(Advance("", count, count, 1.0), is_done=True)
        return True

    def carry_out(self, attempt: WorkContext) -> Ending:
        self._stop = attempt.stop
        attempt.writer.update(**self._job.header, files={}, files_sha256=None)
        try:
            if self._failure:
                raise self._failure
            if not self._job.placement.tasks:
                self._board.folder.remove()
                attempt.writer.note(phase="sharding")
                self._make_share(0, 1)
            attempt.writer.note(phase="joining")
            fields = self._finish(attempt)
            return Ending("done", denial_notice(fields.get("guard")), fields)
        except _InterruptedError:
            return Ending("stopped")
        except PinfoldError as error:  # Our own traceback would bury the experiment's.
            print(error.trace if isinstance(error, ShardError) else "", end="", file=sys.stderr)
            return Ending("failed", explain(error, self._job.secrets))

    @functools.cached_property
    def _listed(self) -> dict[str, ListedSource]:
        """Each source's parts and remaining work, as the launcher listed them."""
        sha256 = self._job.header["closure"]["shards"]["list"]
        return dict(json.loads(read_object(self._folder.store, sha256)))

    def _parts(self, name: str) -> list[Part]:
        return [self._at_hand(name, Part.from_list(row)) for row in self._listed[name]["parts"]]

    def _make_share(self, task: int, tasks: int) -> int:
        """Make a task's share of the shards, and return their number.

        A shard that a killed task has already made is not made again.
        """
        shares = {n: Todo.from_dict(s["todo"]).share(task, tasks) for n, s in self._listed.items()}
        todos = {name: self._left_of(name, share) for name, share in shares.items() if share.shards}
        count = sum(len(share.shards) for share in shares.values())
        total = sum(todo.size for todo in todos.values()) or 1
        done, before = count - sum(len(todo.shards) for todo in todos.values()), 0.0
        for name, todo in todos.items():
            if not todo.shards:
                continue
            recipe, weight = self._recipe(name), todo.size / total
            _log.info("%s: %d shards to make", recipe.label, len(todo.shards))
            watch = functools.partial(self._watch_within, Advance("", count, done, before), weight)
            try:
                make_shards(recipe, todo, self._job.workers, watch, self.in_process_bytes)
            except ShardError:
                if not todo.tokens:  # Else the last step finds out whether that part is needed.
                    raise
            done, before = done + len(todo.shards), before + weight
        return count

    def _left_of(self, name: str, share: Todo) -> Todo:
        held = self._recipe(name).shelf.find(part for shard in share.shards for part in shard)
        left = [shard for shard in share.shards if any(part.key not in held for part in shard)]
        return Todo([[self._at_hand(name, part) for part in shard] for shard in left], share.tokens)

    def _watch_within(self, before: Advance, weight: float, advance: Advance) -> None:
        """Report a source's progress as the task's. `weight` is its share of the task's bytes."""
        done = before.shards_done + advance.shards_done
        share = before.share + weight * advance.share
        self._watch(Advance(advance.label, before.shards, done, share))

    def _watch(self, advance: Advance) -> None:
        self._check_stop()
        pause = 0.5 if self._folder.location.local else 5.0
        if time.monotonic() - self._posted >= pause:
            self._posted = time.monotonic()
            if self._job.placement.tasks and self._board.is_closed_to(self._task):
                raise _InterruptedError
            with contextlib.suppress(OSError):
                self._post(advance)

    def _check_stop(self, _: object = None) -> None:
        if self._stop.is_set():
            raise _InterruptedError

    def _post(self, advance: Advance, is_done: bool = False) -> None:
        report: Report = {
            "shards": advance.shards,
            "shards_done": advance.shards_done,
            "share": advance.share,
            "seconds": time.monotonic() - self._started,
            "is_done": is_done,
        }
        self._board.post(self._task, report)

    def _at_hand(self, name: str, part: Part) -> Part:
        """Return a part that reads the store's copy of its file, if there is one.

        The launcher's file may be out of this machine's reach.
        """
        if not (copies := self._copies(name)):
            return part
        file, copy = part.file, Location.parse(copies[part.number])
        return dataclasses.replace(
            part, file=DataFile(copy, file.format, file.size, None, original=str(file))
        )

    def _fetch_copies(self, name: str) -> list[Path]:
        stored = self._job.header["closure"].get(name)
        return fetch_files(self._folder.store, stored, self._scratch / name) if stored else []
