"""A run's rows as its model will see them."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NotRequired, TypedDict

import numpy as np

from pinfold.analysis.data import describe_data
from pinfold.analysis.tables import printable
from pinfold.data.batching.packing import Packing
from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.rows import PADDING_SEGMENT, Packed, read_rows, row_at, spread_rows
from pinfold.data.batching.transforms import RowTransform
from pinfold.data.tokens.questions import Questions
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.nodes.train.spec.data import is_trained_on
from pinfold.nodes.train.spec.run import Run
from pinfold.store.records import SplitCounts

OPENING, CLOSING = "\u27e6", "\u27e7"
_QUANTILES = {"shortest": 0.0, "median": 0.5, "p90": 0.9, "p99": 0.99, "longest": 1.0}
_SHOWN_CHARACTERS, _SHOWN_SEQUENCES = 400, 8


class ShownSpan(TypedDict):
    """Neighbouring tokens that are all scored, or all not."""

    text: str
    ids: list[int]
    scored: bool


class ShownSequence(TypedDict):
    role: str
    """`document`, `padding`, `prompt`, `chosen` or `rejected`."""
    spans: list[ShownSpan]


class ShownRow(TypedDict):
    number: int
    tokens: int
    scored: int
    sequences: list[ShownSequence]


class InspectedSplit(TypedDict):
    summary: str
    counts: SplitCounts

    # Only for a split that is tokenized.
    lengths: NotRequired[dict[str, int]]
    """Quantiles of the length in tokens."""
    dropped_rows: NotRequired[dict[str, list[int]]]
    """The numbers of rows that were dropped, by reason."""
    rows: NotRequired[list[ShownRow]]


def inspect_splits(run: Run, data: Prepared, count: int) -> dict[str, InspectedSplit]:
    """Describe each split, with sample rows: the first that training takes, or an even spread."""
    described = data.describe(run.train.eval_rows)
    summaries = dict(zip(described, describe_data(run, described), strict=True))
    splits: dict[str, InspectedSplit] = {
        name: {"summary": summaries[name], "counts": described[name]} for name in described
    }
    tokenized: dict[str, Packed | Questions] = {**data.questions, **data.packed}
    for name, split in tokenized.items():
        tokenizer, numbers = Tokenizer.of(run.data), spread_rows(split.rows, count)
        if is_trained_on(name):
            numbers = [row_at(split.rows, run.data.seed or 0, at) for at in range(len(numbers))]
        if isinstance(split, Questions):
            rows = list(_question_rows(split, numbers, tokenizer))
        else:
            rows = list(_packed_rows(run, name, split, numbers, tokenizer))
        if isinstance(split, Packing):
            dropped, lengths = {}, _lengths(split.corpus.column("length"))
        else:
            kept = split if isinstance(split, Questions) else split.chats
            dropped, lengths = kept.dropped_rows, _lengths([kept.column("tokens")])
        splits[name] |= {"lengths": lengths, "dropped_rows": dropped, "rows": rows}
    return splits


def inspection_text(splits: dict[str, InspectedSplit]) -> str:
    parts = []
    for split in splits.values():
        lines = [split["summary"]]
        if lengths := split.get("lengths"):
            unit = "a document" if "documents" in split["counts"] else "a chat"
            unit = unit if "rows" in split["counts"] else "a row, with all its options"
            roles = {one["role"] for row in split.get("rows", ()) for one in row["sequences"]}
            unit = "a prompt" if roles == {"prompt"} else unit
            lines.append(
                f"  Tokens in {unit}: " + ", ".join(f"{k} {n:,}" for k, n in lengths.items())
            )
        for why, numbers in split.get("dropped_rows", {}).items():
            lines.append(
                f"  Dropped as {why.replace('_', ' ')}: rows {', '.join(map(str, numbers))}"
            )
        for row in split.get("rows", ()):
            sequences = row["sequences"]
            lines.append(
                f"  Row {row['number']}: {row['tokens']:,} tokens, {row['scored']:,} scored"
            )
            lines += (
                f"    {sequence['role']}: {_marked(sequence)}"
                for sequence in sequences[:_SHOWN_SEQUENCES]
            )
            if (more := len(sequences) - _SHOWN_SEQUENCES) > 0:
                lines.append(f"    and {more} more")
        parts.append("\n".join(lines))
    return "\n\n".join(parts)


def _packed_rows(
    run: Run, split: str, packing: Packed, numbers: list[int], tokenizer: Tokenizer
) -> Iterator[ShownRow]:
    rows = read_rows(packing, numbers, tokenizer.pad_id)
    counts_padding = run.train.count_padding and is_trained_on(split)
    if is_trained_on(split):
        rows = list(map(RowTransform(run), rows, itertools.count()))
    for number, row in zip(numbers, rows, strict=True):
        scored = np.roll(row.targets(counts_padding), 1)
        segments = dict.fromkeys(row.segments.tolist())
        roles = {n: "padding" if n == PADDING_SEGMENT else "document" for n in segments}
        parts = ((roles[n], row.segments == n) for n in segments)
        yield _row(number, [_sequence(r, row.tokens[at], scored[at], tokenizer) for r, at in parts])


def _question_rows(
    split: Questions, numbers: list[int], tokenizer: Tokenizer
) -> Iterator[ShownRow]:
    in_file = split.column("row")
    for number, question in zip(numbers, split.read(numbers), strict=True):
        roles = ("chosen" if n == question.answer else "rejected" for n in itertools.count())
        is_prompt = not question.options[0].scored.any()
        options = zip(["prompt"] if is_prompt else roles, question.options, strict=False)
        sequences = [
            _sequence(role, option.tokens, option.scored, tokenizer) for role, option in options
        ]
        yield _row(int(in_file[number]), sequences)


def _row(number: int, sequences: list[ShownSequence]) -> ShownRow:
    spans = [
        span
        for sequence in sequences
        if sequence["role"] != "padding"
        for span in sequence["spans"]
    ]
    scored = sum(len(s["ids"]) for sequence in sequences for s in sequence["spans"] if s["scored"])
    tokens = sum(len(span["ids"]) for span in spans)
    return {"number": number, "tokens": tokens, "scored": scored, "sequences": sequences}


def _sequence(role: str, tokens: Any, scored: Any, tokenizer: Tokenizer) -> ShownSequence:
    """Split a sequence into scored and unscored spans, each with its text.

    A span's text is what it adds to the decoding so far, since many decoders drop a leading space.
    """
    spans, ids, before = [], [], ""
    for is_scored, group in itertools.groupby(
        zip(tokens.tolist(), scored.tolist(), strict=True), lambda pair: pair[1]
    ):
        span_ids = [token for token, _ in group]
        ids += span_ids
        # A character that is cut between two spans goes to the second.
        text = tokenizer.backend.decode(ids, skip_special_tokens=False)
        text = text.rstrip("\ufffd") if len(ids) < len(tokens) else text
        spans.append(ShownSpan(text=text[len(before) :], ids=span_ids, scored=is_scored))
        before = text
    return {"role": role, "spans": spans}


def _marked(sequence: ShownSequence) -> str:
    if sequence["role"] == "padding":
        spans = sequence["spans"]
        scored = ", scored" if any(span["scored"] for span in spans) else ""
        return f"{sum(len(span['ids']) for span in spans):,} tokens{scored}"
    texts = [(_shortened(span["text"]), span["scored"]) for span in sequence["spans"]]
    return "".join(f"{OPENING}{text}{CLOSING}" if scored else text for text, scored in texts)


def _shortened(text: str) -> str:
    if len(text) <= _SHOWN_CHARACTERS:
        return printable(text)
    half = _SHOWN_CHARACTERS // 2
    return f"{printable(text[:half])} [{len(text) - 2 * half:,} more] {printable(text[-half:])}"


def _lengths(chunks: Iterable[Any]) -> dict[str, int]:
    counts: Counter[int] = Counter()
    for chunk in chunks:
        counts.update(chunk.tolist())
    lengths = sorted(counts)
    reached = np.cumsum([counts[length] for length in lengths])
    places = (np.searchsorted(reached, share * reached[-1]) for share in _QUANTILES.values())
    return {name: lengths[place] for name, place in zip(_QUANTILES, places, strict=True)}
