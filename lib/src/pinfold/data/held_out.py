"""What chats and pairs share once they are tokens: a hold-out, and the checks on both sides."""

import fractions
import importlib.metadata
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from pinfold.data.files import require_unchanged
from pinfold.data.questions import Question, Questions, store_questions
from pinfold.data.records import Record, read_records
from pinfold.data.tokenizer import Tokenizer
from pinfold.spec.errors import InputError
from pinfold.spec.run import Run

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
        encode = encoder(tokenizer)
        for record in read_records(source, split):
            yield _fitted(encode(record), record, run, settings[0])
        require_unchanged(source, digests[split])

    libraries = list(map(importlib.metadata.version, ("tokenizers", "jinja2")))
    values = [run.data.chat_template, run.train.seq_len, source.ignore, *map(run.get, settings)]
    found = store_questions([noun, digests[split], tokenizer.sha256, values, libraries], make)
    if not found.rows:
        why = ", ".join(f"{n:,} {what.replace('_', ' ')}" for what, n in found.counts.items())
        fixes = {
            "too_long": " Raise train.seq_len.",
            "with_special_tokens": " Leave special tokens to the template.",
        }
        fix = "".join(text for what, text in fixes.items() if what in found.counts)
        raise InputError(f"data.{split} ({source.path}) has no {noun} to use: {why}.{fix}")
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
