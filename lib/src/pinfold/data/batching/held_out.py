"""Holding out tokenized chats or pairs, and checking the training and validation sets."""

import fractions
from collections.abc import Mapping

import numpy as np

from pinfold.data.tokens.corpus import TokenCache
from pinfold.data.tokens.question_shards import tokenize_questions
from pinfold.data.tokens.questions import Questions
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError

_BIASED_DROPS = {
    "too_long": " Raise train.seq_len.",
    "with_special_tokens": " Leave special tokens to the template.",
    "cut_off": " Raise the max_tokens that they were sampled with.",
}
"""The reasons for dropping a row that bias the remaining data, each with its fix."""


def read_split(
    run: Run, split: str, digests: Mapping[str, str], noun: str, cache: TokenCache
) -> Questions:
    """Return a split's chats or pairs, unless too much of them is lost."""
    source, questions = (
        run.data.sources[split],
        tokenize_questions(run, split, digests[split], cache),
    )
    require_known_tokens(run, split, questions)
    why = ", ".join(f"{n:,} {what.replace('_', ' ')}" for what, n in questions.counts.items())
    fix = "".join(text for what, text in _BIASED_DROPS.items() if what in questions.counts)
    if not questions.rows:
        raise InputError(f"data.{split} ({source.path}) has no {noun} to use: {why}.{fix}")
    share = sum(questions.counts.get(what, 0) for what in _BIASED_DROPS) / questions.counts["read"]
    if share > run.data.max_dropped:
        raise InputError(
            f"data.{split} ({source.path}) would lose {share:.0%} of its {noun}s: {why}.{fix} To "
            "train on the rest, raise data.max_dropped."
        )
    return questions


def require_known_tokens(run: Run, split: str, questions: Questions) -> None:
    """Refuse a split in which the share of unknown tokens exceeds `data.max_unknown`."""
    path = run.data.sources[split].path
    tokens = int(questions.column("tokens").sum()) if questions.unknown_tokens else 0
    if questions.unknown_tokens > run.data.max_unknown * tokens:
        raise InputError(
            f"The tokenizer {run.data.tokenizer} does not suit data.{split} ({path}): "
            f"{questions.unknown_tokens / tokens:.1%} of the tokens are unknown to it. Set "
            "data.tokenizer to the right one, or raise data.max_unknown."
        )


def hold_out(run: Run, every: Questions, share: float, noun: str) -> tuple[Questions, Questions]:
    if every.rows < 2:
        raise InputError(
            f"{run.data.train.path} has one {noun}, too few to hold any out. Add some."
        )
    count = trained_on(every.rows, share)
    return every.only(slice(count), "held_out"), every.only(slice(count, None), "trained_on")


def trained_on(count: int, holdout: float | None) -> int:
    """Return how many rows are left for training.

    The hold-out is rounded down, but each side gets at least one row.
    """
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
