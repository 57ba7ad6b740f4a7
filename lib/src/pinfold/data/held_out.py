"""What chats and pairs share once they are tokens: a hold-out, and the checks on both sides."""

import fractions
import importlib.metadata
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from pinfold.data.files import require_unchanged
from pinfold.data.questions import Question, Questions, count_unknown, store_questions
from pinfold.data.records import Record, read_records
from pinfold.data.tokenizer import Tokenizer
from pinfold.spec.errors import InputError
from pinfold.spec.run import Run

_BIASED_DROPS = {
    "too_long": " Raise train.seq_len.",
    "with_special_tokens": " Leave special tokens to the template.",
    "cut_off": " Raise the max_tokens that they were sampled with.",
}
"""The reasons for dropping a row that leave the rest unlike the whole, each with its fix."""
Encode = Callable[[Record], Question | str]


def read_split(
    run: Run,
    split: str,
    digests: Mapping[str, str],
    noun: str,
    encoder: Callable[[Tokenizer], Encode],
    settings: list[str],
) -> Questions:
    """`settings` name those that decide the rows. The first says what becomes of a long one."""
    source, tokenizer = run.data.sources[split], Tokenizer.of(run.data)

    def make() -> Iterator[Question | str]:
        encode, unknown, tokens = encoder(tokenizer), 0, 0
        for record in read_records(source, split):
            found = _fitted(encode(record), record, run, settings[0])
            if isinstance(found, Question):
                unknown += count_unknown(found.options, tokenizer)
                tokens += sum(len(option.tokens) for option in found.options)
            yield found
        if unknown > run.data.max_unknown * tokens:
            raise InputError(
                f"The tokenizer {run.data.tokenizer} does not suit data.{split} ({source.path}): "
                f"{unknown / tokens:.1%} of the tokens are unknown to it. Set data.tokenizer to "
                "the right one, or raise data.max_unknown."
            )
        require_unchanged(source, digests[split])

    libraries = list(map(importlib.metadata.version, ("tokenizers", "jinja2")))
    values = [run.data.chat_template, run.train.seq_len, source.layout, run.data.max_unknown]
    values += map(run.get, settings)
    found = store_questions([noun, digests[split], tokenizer.sha256, values, libraries], make)
    why = ", ".join(f"{n:,} {what.replace('_', ' ')}" for what, n in found.counts.items())
    fix = "".join(text for what, text in _BIASED_DROPS.items() if what in found.counts)
    if not found.rows:
        raise InputError(f"data.{split} ({source.path}) has no {noun} to use: {why}.{fix}")
    share = sum(found.counts.get(what, 0) for what in _BIASED_DROPS) / found.counts["read"]
    if share > run.data.max_dropped:
        raise InputError(
            f"data.{split} ({source.path}) would lose {share:.0%} of its {noun}s: {why}.{fix} To "
            "train on the rest, raise data.max_dropped."
        )
    return found


def hold_out(run: Run, every: Questions, share: float, noun: str) -> tuple[Questions, Questions]:
    if every.rows < 2:
        raise InputError(
            f"{run.data.train.path} has one {noun}, too few to hold any out. Add some."
        )
    count = trained_on(every.rows, share)
    return every.only(slice(count), "held_out"), every.only(slice(count, None), "trained_on")


def trained_on(count: int, holdout: float | None) -> int:
    """A hold-out is rounded down, but leaves at least one on each side."""
    if not holdout or count < 2:
        return count
    return count - max(1, int(count * fractions.Fraction(str(holdout))))


def require_apart(run: Run, train: Questions, validation: Questions, noun: str) -> None:
    leaked = np.isin(validation.column("fingerprint"), train.column("fingerprint"))
    if leaked.any() and not run.data.allow_overlap:
        raise InputError(
            f"{leaked.sum():,} of {validation.rows:,} validation {noun}s are also in the training "
            f"data, first {noun} {validation.column('row')[leaked][0]:,} of "
            f"{(run.data.validation or run.data.train).path}. Remove them from one side, or set "
            "data.allow_overlap=true."
        )


def _fitted(found: Question | str, record: Record, run: Run, setting: str) -> Question | str:
    seq_len = run.train.seq_len
    if isinstance(found, str) or (longest := max(len(o.tokens) for o in found.options)) <= seq_len:
        return found
    if run.get(setting) == "refuse":
        raise record.error(
            f"a transcript has {longest:,} tokens, and train.seq_len is {seq_len:,}. Raise that, "
            f"or set {setting}=drop."
        )
    return "too_long"
