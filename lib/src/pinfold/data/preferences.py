"""A DPO run's pairs: which are kept, and which of them validate."""

import fractions
import importlib.metadata
from collections.abc import Iterator, Mapping

import numpy as np

from pinfold.data.files import require_unchanged
from pinfold.data.pairs import PairEncoder
from pinfold.data.questions import Question, Questions, store_questions
from pinfold.data.records import Record, read_records
from pinfold.data.tokenizer import Tokenizer
from pinfold.spec.dpo import Dpo
from pinfold.spec.errors import InputError
from pinfold.spec.run import Run


def prepare_pairs(run: Run, dpo: Dpo, digests: Mapping[str, str]) -> dict[str, Questions]:
    train, validation = training_pairs(run, dpo, digests), None
    if dpo.holdout:
        every = _read(run, dpo, "train", digests)
        validation = every.only(slice(train.rows, None), "trained_on")
    elif run.data.validation:
        validation = _read(run, dpo, "validation", digests)
    if validation is None:
        return {"train": train}
    if dpo.one_per_prompt:
        _, firsts = np.unique(validation.column("prompt"), return_index=True)
        validation = validation.only(np.sort(firsts), "repeated_prompt")
    leaked = np.isin(validation.column("fingerprint"), train.column("fingerprint"))
    if leaked.any() and not run.data.allow_overlap:
        raise InputError(
            f"{leaked.sum():,} of {validation.rows:,} validation pairs are also in the training "
            f"data, first pair {validation.column('row')[leaked][0]:,} of "
            f"{(run.data.validation or run.data.train).path}. Remove them from one side, or set "
            "data.allow_overlap=true."
        )
    if run.data.validation:
        _check_declared(run, "validation", validation)
    return {"train": train, "validation": validation}


def training_pairs(run: Run, dpo: Dpo, digests: Mapping[str, str]) -> Questions:
    pairs = _read(run, dpo, "train", digests)
    _check_declared(run, "train", pairs)
    if dpo.holdout and pairs.rows < 2:
        raise InputError(f"{run.data.train.path} has one pair, too few to hold any out. Add some.")
    return pairs.only(slice(trained_on(pairs.rows, dpo)), "held_out") if dpo.holdout else pairs


def trained_on(pairs: int, dpo: Dpo) -> int:
    """A hold-out is rounded down, but leaves at least one pair on each side."""
    if not dpo.holdout or pairs < 2:
        return pairs
    return pairs - max(1, int(pairs * fractions.Fraction(str(dpo.holdout))))


def _check_declared(run: Run, split: str, pairs: Questions) -> None:
    source = run.data.sources[split]
    if source.pairs not in (None, pairs.rows):
        raise InputError(
            f"data.{split} ({source.path}) gives {pairs.rows:,} pairs, not the {source.pairs:,} "
            f"that the experiment declares. Check the data, or data.{split}.pairs."
        )


def _read(run: Run, dpo: Dpo, split: str, digests: Mapping[str, str]) -> Questions:
    source, tokenizer = run.data.sources[split], Tokenizer.load(run.data.tokenizer)

    def make() -> Iterator[Question | str]:
        encoder = PairEncoder(tokenizer, run.data.chat_template)
        for record in read_records(source, split):
            yield _fitted(encoder.encode(record), record, run.train.seq_len, dpo.long_pairs)
        require_unchanged(source, digests[split])

    libraries = list(map(importlib.metadata.version, ("tokenizers", "jinja2")))
    settings = [run.data.chat_template, run.train.seq_len, dpo.long_pairs, source.ignore]
    pairs = store_questions(["pairs", digests[split], tokenizer.sha256, settings, libraries], make)
    if not pairs.rows:
        why = ", ".join(f"{n:,} {what.replace('_', ' ')}" for what, n in pairs.counts.items())
        fix = " Raise train.seq_len." if "too_long" in pairs.counts else ""
        fix += (
            " Leave special tokens to the template."
            if "with_special_tokens" in pairs.counts
            else ""
        )
        raise InputError(f"data.{split} ({source.path}) has no pair to use: {why}.{fix}")
    return pairs


def _fitted(pair: Question | str, record: Record, seq_len: int, long_pairs: str) -> Question | str:
    if isinstance(pair, str) or (longest := max(len(o.tokens) for o in pair.options)) <= seq_len:
        return pair
    if long_pairs == "refuse":
        raise record.error(
            f"a transcript has {longest:,} tokens, and train.seq_len is {seq_len:,}. Raise that, "
            "or set dpo.long_pairs=drop."
        )
    return "too_long"
