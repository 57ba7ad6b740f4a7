"""A DPO run's pairs: which are kept, and which of them validate."""

import fractions
import importlib.metadata
from collections.abc import Iterator, Mapping

import numpy as np

from pinfold.data.chat import Chat
from pinfold.data.layouts import Message, read_pair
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
    path, seq_len = run.data.sources[split].path, run.train.seq_len

    def make() -> Iterator[Question | str]:
        chat = Chat(Tokenizer.load(run.data.tokenizer), run.data.chat_template)
        chat.end_of_turn  # noqa: B018  (a template that fails is not the first row's fault)
        return (_encode(record, chat, seq_len, dpo.long_pairs) for record in read_records(path))

    libraries = list(map(importlib.metadata.version, ("tokenizers", "jinja2")))
    settings = [run.data.chat_template, seq_len, dpo.long_pairs]
    pairs = store_questions(
        ["pairs", digests[split], digests["tokenizer"], settings, libraries], make
    )
    if not pairs.rows:
        why = ", ".join(f"{n:,} {what.replace('_', ' ')}" for what, n in pairs.counts.items())
        fix = " Raise train.seq_len." * ("too_long" in pairs.counts)
        raise InputError(f"data.{split} ({path}) has no pair to use: {why}.{fix}")
    return pairs


def _encode(record: Record, chat: Chat, seq_len: int, long_pairs: str) -> Question | str:
    pair = read_pair(record)
    sides = [[_closed_once(turn, chat) for turn in side] for side in (pair.chosen, pair.rejected)]
    for side in sides:
        if not side or side[-1]["role"] != "assistant" or not side[-1]["content"].strip():
            return "blank"
    try:
        chosen, rejected = (chat.encode(pair.prompt, side) for side in sides)
    except Exception as error:  # The tokenizer raises plain Exception, and names no text.
        raise record.error(str(error)) from error
    if np.array_equal(chosen.tokens, rejected.tokens):
        return "identical"
    if not (chosen.scored.any() and rejected.scored.any()):
        return "blank"
    if (longest := max(len(chosen.tokens), len(rejected.tokens))) <= seq_len:
        return Question([chosen, rejected])
    if long_pairs == "refuse":
        raise record.error(
            f"a transcript has {longest:,} tokens, and train.seq_len is {seq_len:,}. Raise that, "
            "or set dpo.long_pairs=drop."
        )
    return "too_long"


def _closed_once(turn: Message, chat: Chat) -> Message:
    is_reply = turn["role"] == "assistant"
    return turn | {"content": chat.without_ending(turn["content"])} if is_reply else turn
