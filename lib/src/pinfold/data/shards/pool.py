"""Making shards in a pool of processes.

The pool is a program of its own. Forking the caller would copy its threads' locks, and
`multiprocessing`'s other ways to start would run `launch.py` again.
"""

import contextlib
import functools
import json
import logging
import multiprocessing
import os
import pkgutil
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from pinfold.data.shards.cached import writing_in
from pinfold.data.shards.shelf import Held, Maker, Recipe, Shelf, Todo, TodoJson, still_to_do
from pinfold.data.sources.parts import Part
from pinfold.spec.errors import InputError, PinfoldError, describe_error
from pinfold.store.location import Location
from pinfold.store.outages import riding_out

_TRIES = 3
"""How often work is tried when its process dies."""
_POLL_SECONDS = 0.25
_log = logging.getLogger("pinfold.pool")


class _Order(TypedDict, total=False):
    """What the pool's program is asked to make. The first three are a `Recipe`'s."""

    maker: str
    arguments: Mapping[str, Any]
    shelf: str
    todo: TodoJson
    processes: int
    scratch: str


class _Report(TypedDict, total=False):
    """A line from the pool: a shard's `tokens` or its `error`, or else the `end` of all work."""

    shard: int
    tokens: int
    error: str
    trace: str
    end: bool


_order = _Order()
"""The order that this process serves, if it is the pool or one of its workers."""


class ShardError(InputError):
    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.trace = trace
        """The traceback, if the fault is in the experiment's code."""


@dataclass(frozen=True)
class Advance:
    label: str
    shards: int
    shards_done: int
    share: float
    """The share that is done, of the bytes or of the tokens that are wanted."""


Watcher = Callable[[Advance], object]
"""A progress callback. It is called several times a second, and may raise to end the work."""


def complete(
    recipe: Recipe,
    parts: Sequence[Part],
    workers: int,
    watch: Watcher,
    max_tokens: int | None = None,
    in_process_bytes: int = -1,
) -> Mapping[str, Held]:
    """Make the missing shards, and return each part's result by its key.

    Work of up to `in_process_bytes` is done without starting a pool.
    """
    before, one_by_one = None, False
    while True:
        held = recipe.shelf.find(parts)
        todo = still_to_do(parts, held, workers, recipe.least_bytes, max_tokens)
        if not todo.shards:
            return held
        if held.keys() == before:
            raise PinfoldError(f"{recipe.shelf.folder} does not keep what is written. Check it.")
        before, todo = set(held), Todo([todo.shards[0][:1]]) if one_by_one else todo
        try:
            make_shards(recipe, todo, workers, watch, in_process_bytes)
        except InputError:
            if one_by_one or not max_tokens:
                raise
            # The faulty part may lie beyond `max_tokens`. Go on one part at a time, since the
            # first missing part is always needed.
            before, one_by_one = None, True


def make_shards(
    recipe: Recipe, todo: Todo, workers: int, watch: Watcher, in_process_bytes: int = -1
) -> None:
    if todo.size <= in_process_bytes:
        maker = pkgutil.resolve_name(recipe.maker)(**recipe.arguments)
        for shard in todo.shards:
            _make(maker, shard, recipe.shelf, None)
        return
    sizes = [sum(part.size for part in shard) for shard in todo.shards]
    processes, done, size, tokens = min(workers, len(sizes)), 0, 0, 0
    order: _Order = {
        "maker": recipe.maker,
        "arguments": recipe.arguments,
        "shelf": str(recipe.shelf.folder),
        "todo": todo.to_dict(),
        "processes": processes,
    }
    total, threads = sum(sizes) or 1, recipe.threads or max(1, workers // processes)
    with contextlib.closing(_reports(order, threads)) as reports:
        for report in reports:
            if "error" in report:
                raise ShardError(report["error"], report["trace"])
            if "shard" in report:
                done, size = done + 1, size + sizes[report["shard"]]
                tokens += report["tokens"]
            share = max(size / total, min(1.0, tokens / todo.tokens) if todo.tokens else 0)
            watch(Advance(recipe.label, len(sizes), done, share))


def _reports(order: _Order, threads: int) -> Generator[_Report]:
    """Start the pool in an empty working folder, and yield its reports: empty if no news came."""
    variables = {
        # The order of a set then stays the same, and with it the bytes that are written.
        "PYTHONHASHSEED": "0",
        "TOKENIZERS_PARALLELISM": str(threads > 1).lower(),
        **dict.fromkeys(("RAYON_NUM_THREADS", "OMP_NUM_THREADS"), str(threads)),
        # Else glibc returns each batch's arrays to the kernel, which doubles MinHash's time.
        "MALLOC_MMAP_THRESHOLD_": str(2**25),
        "MALLOC_TRIM_THRESHOLD_": str(2**27),
    }
    listening, telling = os.pipe()
    with (
        tempfile.TemporaryDirectory(prefix="pinfold-") as scratch,
        open(listening, "rb", 0) as pipe,
    ):
        (empty := Path(scratch, "empty")).mkdir()
        (file := Path(scratch, "order.json")).write_text(json.dumps(order | {"scratch": scratch}))
        # The pool is killed at its end, so its temporary files go where this process removes them.
        process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-u",
                "-c",
                f"import {__name__} as p; p.serve()",
                file,
                str(telling),
            ],
            cwd=empty,
            env=os.environ | variables | {"PWD": str(empty), "TMPDIR": scratch},
            stdin=subprocess.PIPE,
            stdout=2,
            pass_fds=[telling],
            start_new_session=True,
        )
        os.close(telling)
        with process:
            try:
                while True:
                    has_ended = process.poll() is not None
                    has_news = select.select([pipe], [], [], _POLL_SECONDS)[0]
                    line = pipe.readline() if has_news else b""
                    if (report := json.loads(line or "{}")).get("end"):
                        return
                    yield report
                    if has_ended and not line:
                        raise ChildProcessError(f"The pool ended with code {process.returncode}")
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)


def _make(maker: Maker, parts: Sequence[Part], shelf: Shelf, scratch: str | None) -> int:
    """Make and store one shard. Return its number of tokens, or 0 if the maker counts none."""
    with writing_in(shelf.folder), tempfile.TemporaryDirectory(dir=scratch) as folder:
        facts = maker.write(parts, Path(folder))
        for part in parts:
            part.file.require_hash(part.sha256)
        shelf.put(parts, facts, Path(folder))
    return sum(part_facts.get("tokens", 0) for part_facts in facts)


@functools.cache
def _maker() -> Maker:
    maker: Maker = pkgutil.resolve_name(_order["maker"])(**_order["arguments"])
    return maker


def _work_on(number: int) -> _Report:
    try:
        with riding_out():
            parts = list(map(Part.from_list, _order["todo"]["shards"][number]))
            shelf = Shelf(Location.parse(_order["shelf"]))
            return {"shard": number, "tokens": _make(_maker(), parts, shelf, _order["scratch"])}
    except Exception as error:
        message = str(error) if isinstance(error, PinfoldError) else describe_error(error)
        return {"shard": number, "error": message, "trace": getattr(error, "trace", "")}


def _results(waiting: list[int], is_enough: Callable[[], bool]) -> Iterator[_Report]:
    """Run one pool, and yield each shard's result.

    A shard stays in `waiting` until it has a result, since a process may die.
    """
    context = multiprocessing.get_context("fork")
    with futures.ProcessPoolExecutor(_order["processes"], context) as pool:
        unstarted, running = waiting[::-1], set[futures.Future[_Report]]()
        while running or (unstarted and not is_enough()):
            while unstarted and len(running) < _order["processes"] and not is_enough():
                running.add(pool.submit(_work_on, unstarted.pop()))
            ended, running = futures.wait(running, return_when=futures.FIRST_COMPLETED)
            for future in sorted(ended, key=lambda future: future.exception() is not None):
                waiting.remove(future.result()["shard"])
                yield future.result()


def _die_with_caller(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def serve() -> None:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # The caller acts on a time limit's warning.
    threading.Thread(target=_die_with_caller, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _order.update(json.loads(Path(sys.argv[1]).read_bytes()))
    waiting, wanted = list(range(len(_order["todo"]["shards"]))), _order["todo"]["tokens"]
    faults: list[_Report] = []
    tokens = 0

    def is_enough() -> bool:
        return bool(faults or (wanted and tokens >= wanted))

    with open(int(sys.argv[2]), "w", buffering=1) as pipe:
        for tries_left in reversed(range(_TRIES)):
            try:
                for result in _results(waiting, is_enough):
                    if "error" in result:
                        faults.append(result)
                    else:
                        tokens += result["tokens"]
                        print(json.dumps(result), file=pipe)
                break
            except BrokenProcessPool:
                _log.warning("warning: a process died in the middle of a shard.")
                if not tries_left:
                    file = Part.from_list(_order["todo"]["shards"][waiting[0]][0]).file
                    why = f"A process died {_TRIES} times, last near {file}. If memory ran out, "
                    why += "lower --map-workers, or raise resources.memory_gib."
                    faults.append({"shard": waiting[0], "error": why, "trace": ""})
        # Report the source's first fault, so the message is the same for any number of processes.
        last = min(faults, key=lambda fault: fault["shard"], default=_Report(end=True))
        print(json.dumps(last), file=pipe)
