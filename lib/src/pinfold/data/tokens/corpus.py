"""A source's tokens, end to end, as they lie in shards. Memory does not grow with their number."""

import array
import bisect
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from pinfold.data.shards.blocks import KEPT_BYTES, ArrayFile
from pinfold.data.shards.cached import build_once, entry_for, summary_of
from pinfold.data.shards.pool import Advance, Watcher, complete
from pinfold.data.shards.shelf import Held, Shelf
from pinfold.data.sources.parts import Part, checked_parts
from pinfold.data.tokens.encoding import token_type
from pinfold.data.tokens.token_shards import INDEX_COLUMNS, token_recipe, token_shelf
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.machine import usable_cores
from pinfold.spec.durations import time_left
from pinfold.spec.sources import Source
from pinfold.store.cache import remembered
from pinfold.store.location import Location

IN_PROCESS_BYTES = 6 * 2**20
"""The most data to tokenize in this process, where it takes less time than starting a pool."""
WHOLE_ROWS = "rows"
"""The stand-in for the text unit of chats and pairs, whose rows are read whole."""
_REPORT_SECONDS = 5.0
_INDEX_CHUNK = 2**16
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenCache:
    """Where tokens are kept, and how those that are missing get made."""

    home: Location | None = None
    """A store's cache. Default: this machine's."""
    workers: int | None = None
    watch: Watcher | None = None
    parts: Mapping[tuple[str, str], Sequence[Part]] = field(default_factory=dict)
    """The parts that a launcher has listed already, by the source's digest and text unit."""
    is_filled_by_a_job: bool = False
    """Whether a job on the cluster makes the tokens, so that planning must not."""


class Span(NamedTuple):
    """Documents that follow each other both in a shard and in the source."""

    shard: str
    first_document: int
    documents: int
    first_token: int
    tokens: int


@dataclass(frozen=True)
class Corpus:
    folder: Location
    """The cache entry, whose file `parts` has the number of each part's first document."""
    list_parts: Callable[[], Sequence[Part]] = field(compare=False, repr=False)
    shelf: Location
    spans: list[Span]
    dtype: str
    blank: int = 0
    """The number of rows left out because they hold no token."""
    unknown: int = 0
    first_unknown: int | None = None
    longest: int = 0
    longest_document: int = 0

    @property
    def documents(self) -> int:
        return sum(span.documents for span in self.spans)

    @property
    def tokens(self) -> int:
        """The number of tokens, end-of-document tokens included."""
        return self._starts[-1]

    @property
    def is_small(self) -> bool:
        """Whether the whole corpus fits into a process's in-memory cache of a store's files."""
        return len(self.spans) <= 16 and self.tokens * int(self.dtype[2:]) <= KEPT_BYTES // 2

    def read(self, start: int, count: int) -> Iterator[Any]:
        """Yield a range of ids, as one array from each shard that they lie in."""
        while count:
            number = bisect.bisect_right(self._starts, start) - 1
            span, within = self.spans[number], start - self._starts[number]
            taken = min(count, span.tokens - within)
            file = ArrayFile(self.shelf / span.shard / "tokens", self.dtype, self.is_small)
            yield file.read(span.first_token + within, taken)
            start, count = start + taken, count - taken

    def column(self, name: str) -> Iterator[Any]:
        """Yield a column of the index, one number for each document, in arrays of bounded size."""
        at = INDEX_COLUMNS.index(name)
        return (rows[:, at] for span in self.spans for rows in _index(self.shelf, span))

    def locate(self, document: int) -> str:
        """Return the file and line that a document came from."""
        firsts = array.array("q", ArrayFile(self.folder / "parts", "<i8").read_bytes(0))
        part = self.list_parts()[bisect.bisect_right(firsts, document) - 1]
        for span in self.spans:
            if document < span.documents:
                break
            document -= span.documents
        single = span._replace(first_document=span.first_document + document, documents=1)
        line = next(_index(self.shelf, single))[0, INDEX_COLUMNS.index("line")]
        return part.place(int(line))

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(span.tokens for span in self.spans)]


class _Extremes(TypedDict):
    unknown: int
    first_unknown: int | None
    longest: int
    longest_document: int


class _Joined(_Extremes):
    spans: list[Span]
    """The spans, which come back from the cache as plain lists."""
    shards: dict[str, int]
    """The bytes of each shard that the spans lie in."""
    blank: int


class _Summary(_Joined):
    """What the cache keeps of a `Corpus`."""

    dtype: str


def tokenize(
    source: Source, source_digest: str, tokenizer: Tokenizer, cache: TokenCache | None = None
) -> Corpus:
    cache = cache or TokenCache()
    shelf = token_shelf(source, tokenizer, cache.home)

    listed = cache.parts.get((source_digest, source.text_unit))
    list_parts = functools.partial(_parts, listed, source, source_digest)

    def build(folder: Path) -> _Summary:
        parts = list_parts()
        if cache.home:
            lacking = shelf.find(parts).keys() ^ {part.key for part in parts}
            shelf.adopt(
                token_shelf(source, tokenizer, None), (p for p in parts if p.key in lacking)
            )
        recipe, workers = (
            token_recipe(source, tokenizer, cache.home),
            cache.workers or usable_cores(),
        )
        watch = cache.watch or reporter()
        held = complete(recipe, parts, workers, watch, source.max_tokens, IN_PROCESS_BYTES)
        # Loading a large tokenizer takes as long as tokenizing a megabyte.
        dtype = remembered(["token type", tokenizer.sha256], lambda: token_type(tokenizer))
        return {**_join(folder, shelf, parts, held, source.max_tokens), "dtype": dtype}

    inputs, is_current = _inputs(source, source_digest, shelf), functools.partial(_has_all, shelf)
    folder, summary = build_once("corpora", inputs, build, cache.home, is_current)
    return Corpus(
        folder,
        list_parts,
        shelf.folder,
        spans=[Span(*span) for span in summary["spans"]],
        dtype=summary["dtype"],
        blank=summary["blank"],
        unknown=summary["unknown"],
        first_unknown=summary["first_unknown"],
        longest=summary["longest"],
        longest_document=summary["longest_document"],
    )


def is_tokenized(
    source: Source, source_digest: str, tokenizer: Tokenizer, home: Location | None
) -> bool:
    shelf = token_shelf(source, tokenizer, home)
    summary = summary_of(entry_for("corpora", _inputs(source, source_digest, shelf), home))
    return summary is not None and _has_all(shelf, summary)


def _parts(listed: Sequence[Part] | None, source: Source, source_digest: str) -> Sequence[Part]:
    return listed or checked_parts(source, source_digest)


def _inputs(source: Source, source_digest: str, shelf: Shelf) -> list[object]:
    return [source_digest, source.format, source.max_tokens, shelf.folder.name]


def _has_all(shelf: Shelf, summary: Mapping[str, Any]) -> bool:
    return bool(shelf.intact(summary["shards"]) == summary["shards"])


def _index(shelf: Location, span: Span) -> Iterator[Any]:
    file, width = ArrayFile(shelf / span.shard / "index", "<i8"), len(INDEX_COLUMNS)
    for start in range(0, span.documents, _INDEX_CHUNK):
        count = min(_INDEX_CHUNK, span.documents - start)
        yield file.read((span.first_document + start) * width, count * width).reshape(count, width)


def _join(
    folder: Path, shelf: Shelf, parts: Sequence[Part], held: Mapping[str, Held], most: int | None
) -> _Joined:
    """Join the parts' results in source order, up to the document that reaches `most` tokens."""
    spans: list[Span] = []
    table, documents, tokens, blank = array.array("q"), 0, 0, 0
    for part in parts:
        if most and tokens >= most:
            break
        shard, facts = held[part.key].shard, held[part.key].facts
        span = Span(shard, *(facts[name] for name in Span._fields[1:]))
        if most and tokens + span.tokens > most:
            span = _shortened(shelf, span, most - tokens)
        table.append(documents)
        documents, tokens = documents + span.documents, tokens + span.tokens
        blank += facts["blank"]
        last = spans[-1] if spans and spans[-1].shard == shard else None
        if last and last.first_document + last.documents == span.first_document:
            spans[-1] = last._replace(
                documents=last.documents + span.documents, tokens=last.tokens + span.tokens
            )
        elif span.documents:
            spans.append(span)
    (folder / "parts").write_bytes(table.tobytes())
    shards = shelf.intact({span.shard for span in spans})
    return {"spans": spans, "shards": shards, "blank": blank, **_extremes(shelf, spans)}


def _shortened(shelf: Shelf, span: Span, least: int) -> Span:
    documents = tokens = 0
    for length in (n for rows in _index(shelf.folder, span) for n in rows[:, 0].tolist()):
        documents, tokens = documents + 1, tokens + length
        if tokens >= least:
            break
    return span._replace(documents=documents, tokens=tokens)


def _extremes(shelf: Shelf, spans: Sequence[Span]) -> _Extremes:
    totals = _Extremes(unknown=0, first_unknown=None, longest=0, longest_document=0)
    first = 0
    for rows in (rows for span in spans for rows in _index(shelf.folder, span)):
        lengths, unknown = (rows[:, INDEX_COLUMNS.index(name)] for name in ("length", "unknown"))
        if lengths.max() > totals["longest"]:
            totals |= {
                "longest": int(lengths.max()),
                "longest_document": first + int(lengths.argmax()),
            }
        if totals["first_unknown"] is None and unknown.any():
            totals["first_unknown"] = first + int(unknown.nonzero()[0][0])
        totals["unknown"] += int(unknown.sum())
        first += len(rows)
    return totals


def reporter() -> Watcher:
    """Return a watcher that logs each source's progress every few seconds."""
    label, started, reported = "", 0.0, 0.0

    def report(advance: Advance) -> None:
        nonlocal label, started, reported
        now = time.monotonic()
        if advance.label != label:
            label, started, reported = advance.label, now, float("-inf")
        if now - reported >= _REPORT_SECONDS:
            reported, done = now, f"{advance.shards_done}/{advance.shards} shards"
            _log.info("%s", f"{label}  {done}  {time_left(now - started, advance.share)}".rstrip())

    return report
