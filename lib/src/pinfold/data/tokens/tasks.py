"""Multiple-choice tasks: each choice follows the question as plain text."""

import importlib.metadata
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pinfold.data.sets.choices import Asked, read_questions
from pinfold.data.shards.cached import build_once
from pinfold.data.sources.files import require_unchanged
from pinfold.data.tokens.continuations import ENCODED_APART, continuation_ids, last_tokens
from pinfold.data.tokens.questions import (
    Option,
    Question,
    Questions,
    QuestionWriter,
    TallyJson,
    count_unknown,
)
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError

LOSES_ITS_START = "the question loses its start"


def prepare_task(run: Run, split: str, digests: Mapping[str, str]) -> Questions:
    source, tokenizer = run.data.sources[split], Tokenizer.of(run.data)

    def build(folder: Path) -> TallyJson:
        with (folder / "index").open("wb") as index, (folder / "tokens").open("wb") as tokens:
            writer = QuestionWriter(index, tokens)
            for asked in read_questions(source, split):
                writer.add(encode_question(asked, tokenizer, run.train.seq_len))
        require_unchanged(source, digests[split])
        return writer.tally.to_dict()

    settings = [run.train.seq_len, source.layout, importlib.metadata.version("tokenizers")]
    inputs = ["task", digests[split], tokenizer.sha256, settings]
    task = Questions.at(*build_once("questions", inputs, build))
    if not task.rows:
        raise InputError(f"data.{split} ({source.path}) is empty: it holds no question.")
    return task


def encode_question(
    asked: Asked, tokenizer: Tokenizer, seq_len: int, setting: str = "train.seq_len"
) -> Question:
    """Tokenize a question with each of its choices.

    A question that is too long loses its start, and the same part for every choice.
    """
    question, choices, answer, losses, record = asked
    context, *wholes = tokenizer.encode_open([question, *(f"{question} {c}" for c in choices)])
    endings = [
        continuation_ids(tokenizer, context, whole, f" {choice}")
        for choice, whole in zip(choices, wholes, strict=True)
    ]
    if not context or not all(ids for ids, _ in endings):
        raise record.error("the question and every choice must each have a token of their own.")
    if (room := seq_len - max(len(ids) for ids, _ in endings)) < 1:
        raise record.error(f"a choice does not fit in {seq_len:,} tokens. Raise {setting}.")
    kept = last_tokens(tokenizer, context, room)
    options = [
        Option(np.array(kept + ids, np.int32), np.arange(len(kept) + len(ids)) >= len(kept))
        for ids, _ in endings
    ]
    notes = list(losses)
    if len(kept) < len(context):
        notes.append(f"{LOSES_ITS_START}, to fit in {setting}")
    if any(is_apart for _, is_apart in endings):
        notes.append(ENCODED_APART)
    return Question(options, answer, notes, count_unknown(options, tokenizer))
