"""Multiple-choice tasks: each choice follows the question as plain text."""

import contextlib
import importlib.metadata
import string
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pinfold.data.continuations import ENCODED_APART, continuation_ids, last_tokens
from pinfold.data.fields import unread_fields
from pinfold.data.files import require_unchanged
from pinfold.data.questions import Option, Question, Questions, store_questions, unknown_tokens
from pinfold.data.records import Record, read_records
from pinfold.data.tokenizer import Tokenizer
from pinfold.spec.errors import InputError, brief
from pinfold.spec.run import Run

MAX_CHOICES = 26
_QUESTIONS = ("question", "query", "context", "ctx", "prompt")
_CHOICES = ("choices", "options", "endings")
_ANSWERS = ("answer", "label", "gold", "answerkey")
LOSES_ITS_START = "the question loses its start"


class Asked(NamedTuple):
    question: str
    choices: list[str]
    answer: int
    losses: list[str]
    record: Record


def prepare_task(run: Run, split: str, digests: Mapping[str, str]) -> Questions:
    source, tokenizer = run.data.sources[split], Tokenizer.of(run.data)

    def make() -> Iterator[Question | str]:
        for record in read_records(source, split):
            yield encode_question(read_question(record), tokenizer, run.train.seq_len)
        require_unchanged(source, digests[split])

    settings = [run.train.seq_len, source.ignore, importlib.metadata.version("tokenizers")]
    task = store_questions(["task", digests[split], tokenizer.sha256, settings], make)
    if not task.rows:
        raise InputError(f"data.{split} ({source.path}) is empty: it holds no question.")
    return task


def read_question(record: Record) -> Asked:
    question, choices, answer = _read(record)
    used = [*filter(None, map(record.named, (_QUESTIONS, _CHOICES))), *_ANSWERS]
    losses = unread_fields(record, used, question, choices, f"Put its text into {used[0]!r}")
    return Asked(question, choices, answer, losses, record)


def encode_question(
    asked: Asked, tokenizer: Tokenizer, seq_len: int, setting: str = "train.seq_len"
) -> Question:
    """A question that is too long loses its start, and the same part for every choice."""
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
    notes = [*losses, *unknown_tokens(options, tokenizer)]
    if len(kept) < len(context):
        notes.append(f"{LOSES_ITS_START}, to fit in {setting}")
    if any(is_apart for _, is_apart in endings):
        notes.append(ENCODED_APART)
    return Question(options, answer, notes)


def _read(record: Record) -> tuple[str, list[str], int]:
    found: list[Any] = [record.first(names) for names in (_QUESTIONS, _CHOICES, _ANSWERS)]
    if any(value is None for value in found):
        raise record.error(
            "a task's row needs the fields 'question', 'choices' and 'answer', and this one has: "
            f"{', '.join(list(record.fields)[:20]) or 'none'}."
        )
    question, choices, answer = found
    labels = None
    if isinstance(choices, dict):  # As in ARC.
        labels, choices = map(Record.of(choices, record.where).fields.get, ("label", "text"))
    if not isinstance(choices, list) or not 2 <= len(choices) <= MAX_CHOICES:
        raise record.error(f"'choices' must be a list of 2 to {MAX_CHOICES}, not {brief(choices)}.")
    texts = [record.text(choice, "a choice").strip() for choice in choices]
    labels = labels if isinstance(labels, list) else None
    number, meant = _answer(record, answer, texts, labels), {}
    for name in filter(record.fields.__contains__, _ANSWERS):
        # Beside the answer, a `label` may be of something else.
        with contextlib.suppress(InputError):
            meant[name] = _answer(record, record.fields[name], texts, labels)
    for name in (name for name in meant if meant[name] != number):
        raise record.lost(name, f"It names another choice than {next(iter(meant))!r}. Correct one")
    return record.text(question, "the question").rstrip(), texts, number


def _answer(record: Record, answer: object, texts: list[str], labels: list[object] | None) -> int:
    # pandas writes a column of whole numbers with a point once it has held a gap.
    answer = int(answer) if isinstance(answer, float) and answer.is_integer() else answer
    if type(answer) is int and not labels and 0 <= answer < len(texts):
        return answer
    numbers, letters = list(map(str, range(len(texts)))), list(string.ascii_uppercase[: len(texts)])
    own = [str(label).strip().upper() for label in (labels or [])[: len(texts)]]
    namings = [own] if own else [texts, numbers, letters]
    given = str(answer).strip()
    meant = {
        names.index(spelling)
        for names in namings
        for spelling in [given if names is texts else given.upper()]
        if spelling in names
    }
    if len(meant) != 1:
        problem = "could mean more than one choice" if meant else "names no choice"
        fix = f"one of its labels: {', '.join(own)}" if own else "its number, counted from 0"
        raise record.error(f"the answer {brief(answer)} {problem}. Give {fix}.")
    return meant.pop()
