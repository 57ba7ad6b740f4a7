"""What has been made of a source's parts. Each result is found again by its part's content.

A shard holds the results of one large part or of several small ones. Which parts share a shard
depends on what was missing at the time, and makes no difference to anything that reads them.
"""

import contextlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, Protocol, TypedDict

from pinfold.data.shards.blocks import SUMMARY, ArrayFile
from pinfold.data.shards.cached import CHECKED_AT_ONCE_BYTES, copy_entry, publish, summary_of
from pinfold.data.sources.parts import PART_BYTES, Part
from pinfold.store.documents import UnreadableError, digest
from pinfold.store.location import Location

PartFacts = dict[str, Any]
"""What a `Maker` reports of one part, such as its counts and its place in the shard."""
_PARTS = "parts"
_GROUP = "group-"
_SHARDS_FOR_EACH_WORKER = 16
_THREADS = 16


class TodoJson(TypedDict):
    shards: list[list[Any]]
    """Each shard's parts, as `Part.to_list` gives them."""
    tokens: int | None


class ListedSource(TypedDict):
    """A source as the launcher lists it for the tasks of a job."""

    parts: list[list[Any]]
    todo: TodoJson
    names: NotRequired[list[str]]
    """The name of each of the source's files. Only maps need these."""


class Maker(Protocol):
    """A writer of shards, which each process builds once from a recipe's arguments."""

    def write(self, parts: Sequence[Part], folder: Path) -> list[PartFacts]:
        """Write a shard's files, and return the facts about each part."""


@dataclass(frozen=True)
class Held:
    shard: str
    facts: PartFacts


@dataclass(frozen=True)
class Shelf:
    """The shards of one recipe."""

    folder: Location

    def put(self, parts: Sequence[Part], facts: Sequence[PartFacts], made: Path) -> None:
        keys = [part.key for part in parts]
        (made / _PARTS).write_text(json.dumps(dict(zip(keys, facts, strict=True))))
        publish(made, {}, self.folder / (_GROUP + digest(keys)[:32] if keys[1:] else keys[0]))

    def find(self, parts: Iterable[Part]) -> dict[str, Held]:
        """Return the results that exist for these parts, by each part's key."""
        keys = {part.key for part in parts}
        names = [name for name in self.folder.names() if name in keys or name.startswith(_GROUP)]
        with ThreadPoolExecutor(_THREADS) as pool:
            tables = dict(zip(names, pool.map(self._parts_in, names), strict=True))
        intact = self.intact([name for name in names if not keys.isdisjoint(tables[name])])
        return {
            key: Held(name, facts)
            for name in sorted(intact)
            for key, facts in tables[name].items()
            if key in keys
        }

    def intact(self, names: Collection[str]) -> dict[str, int]:
        """Return the bytes of each named shard that exists and is not known to be damaged."""
        if self.folder.local:
            listings = {name: (self.folder / name).listing() for name in names}
        else:
            listings = {name: {} for name in names}
            for path, stat in self.folder.listing().items() if names else ():
                name, _, file = path.partition("/")
                listings.get(name, {})[file] = stat
        sizes = {
            name: sum(size for file, (size, _) in listing.items() if not file.startswith("."))
            for name, listing in listings.items()
            if SUMMARY in listing
        }
        if not self.folder.local:
            return sizes
        most = CHECKED_AT_ONCE_BYTES if sum(sizes.values()) <= CHECKED_AT_ONCE_BYTES else 0
        return {n: size for n, size in sizes.items() if summary_of(self.folder / n, most) == {}}

    def adopt(self, other: "Shelf", parts: Iterable[Part]) -> None:
        """Copy the shards that another shelf of the same recipe has for these parts."""
        for name in {held.shard for held in other.find(parts).values()}:
            copy_entry(other.folder / name, self.folder / name)

    def _parts_in(self, name: str) -> dict[str, PartFacts]:
        with contextlib.suppress(UnreadableError):
            if summary_of(self.folder / name, 0) is not None:
                return dict(json.loads(ArrayFile(self.folder / name / _PARTS, "<u1").read_bytes(0)))
        return {}


@dataclass(frozen=True)
class Recipe:
    maker: str
    """The `Maker` class, as `MODULE:CLASS`."""
    arguments: Mapping[str, Any]
    shelf: Shelf
    label: str
    least_bytes: int = 0
    """The least source bytes in a shard, since smaller shards would cost more."""
    part_bytes: int | None = None
    """The rough size of the parts that a large file is split into, if not the default."""
    threads: int | None = None
    """The threads of each process, if not its share of the workers."""


@dataclass(frozen=True)
class Todo:
    shards: list[list[Part]]
    tokens: int | None = None
    """The number of tokens after which to stop."""

    @property
    def size(self) -> int:
        return sum(part.size for shard in self.shards for part in shard)

    def share(self, task: int, tasks: int) -> "Todo":
        """Return one task's shards, dealt in turn so all tasks work near the source's start."""
        return Todo(self.shards[task::tasks], self.tokens and -(-self.tokens // tasks))

    def to_dict(self) -> TodoJson:
        shards = [[part.to_list() for part in shard] for shard in self.shards]
        return {"shards": shards, "tokens": self.tokens}

    @classmethod
    def from_dict(cls, values: TodoJson) -> "Todo":
        return cls(
            [list(map(Part.from_list, shard)) for shard in values["shards"]], values["tokens"]
        )


def still_to_do(
    parts: Sequence[Part],
    held: Mapping[str, Held],
    workers: int,
    least_bytes: int = 0,
    max_tokens: int | None = None,
) -> Todo:
    """Group the parts that have no result into shards.

    With `max_tokens`, stop after the part at which the existing results reach that many.
    """
    missing: dict[str, Part] = {}
    left = max_tokens
    for part in parts:
        if part.key not in held:
            missing[part.key] = part
        elif left and (left := max(0, left - held[part.key].facts["tokens"])) == 0:
            break
    even = sum(part.size for part in missing.values()) // (workers * _SHARDS_FOR_EACH_WORKER)
    most, size = min(PART_BYTES, max(even, least_bytes)), 0
    shards: list[list[Part]] = []
    for part in missing.values():
        if not shards or size + part.size > most:
            shards.append([])
            size = 0
        shards[-1].append(part)
        size += part.size
    return Todo(shards, left or None)
