"""The layouts in which multiple-choice questions are published."""

import dataclasses
import functools
import re
import string
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pinfold.data.formats.fields import unread_fields
from pinfold.data.formats.records import RowRecord, read_records
from pinfold.data.formats.set_rows import PASSAGES
from pinfold.data.sets.asking import read_asked
from pinfold.spec.errors import brief
from pinfold.spec.sources import Source

MAX_CHOICES = 26
_QUESTIONS = ("question", "query", "context", "ctx", "prompt", "problem", "goal", "input")
_LISTS = ("choices", "options", "endings", "mc1_targets", "target_scores")
_ANSWERS = (
    *("answer", "label", "gold", "answerkey", "answer_key", "answer_idx", "answer_index"),
    *("correct", "correct_answer_num", "cop", "target"),
)
_COLUMN = re.compile(r"((?:choice|option|ending|answer|mc_answer|ans|sol|op)[ _]?)?([a-z]|\d\d?)")
"""A column that holds one choice has a name such as `B`, `option_b` or `ans1`."""
_RIGHT_COLUMNS = ("correct answer", "correct_answer", "best answer")
_WRONG_COLUMN = re.compile(r"incorrect[ _]answer([ _]?\d+)?|distractor\d+")
_LETTER_PREFIX = re.compile(r"\(?([A-Za-z])\s?(?:\)|[.:]\s|\uff0e|\u3001)\s*(?=\S)")


class Asked(NamedTuple):
    question: str
    choices: list[str]
    answer: int
    losses: list[str]
    record: RowRecord


class _Choices(NamedTuple):
    texts: list[str]
    fields: list[str]
    """The names of the row's fields that the choices were read from."""
    labels: list[str] | None = None
    """The file's labels for the choices, if any. The row's answer is then one of them."""
    answer: int | None = None
    """The index of the right choice, in layouts that mark it and so need no answer field."""
    counts_from: tuple[int, ...] = (0,)
    """The numbers by which files of this layout may call the first choice."""


_Reading = int | None
"""A way to read an answer in digits: the number to count from, or None for a choice's text."""


def read_questions(source: Source, split: str) -> Iterator[Asked]:
    readings = functools.cache(lambda: _readings_of(read_records(source, split)))
    for record in read_records(source, split):
        yield _question_in(_flattened(record), source.count_from, readings)


def refuse_lettered_choices(record: RowRecord, prompt: str) -> None:
    """Refuse a row whose answer is the letter of a choice that its prompt does not show."""
    answer = _spelled(record.first(_ANSWERS)).lower()
    choices = _in_columns(record) if len(answer) == 1 and answer.isalpha() else None
    if choices and answer in (choices.labels or ()) and not all(t in prompt for t in choices.texts):
        raise record.lost(choices.fields, "Score the file as a task, or put them into the prompt")


def _question_in(
    record: RowRecord, count_from: int | None, readings: Callable[[], set[_Reading]]
) -> Asked:
    name, choices = record.named(_QUESTIONS), _choices_in(record)
    answer_fields = [field for field in _ANSWERS if field in record.fields]
    if not (name and choices and (answer_fields or choices.answer is not None)):
        lacked = "question" if not name else "answer" if choices else "choices"
        needs = "a task's row needs the fields 'question', 'choices' and 'answer'"
        raise record.lacking(needs, lacked)
    if not 2 <= len(choices.texts) <= MAX_CHOICES:
        raise record.error(
            f"'choices' must be a list of 2 to {MAX_CHOICES}, not {brief(choices.texts)}."
        )
    question, used = read_asked(record, name, (*PASSAGES, "text"))
    question = record.text(question, "the question").rstrip()
    if count_from is not None:
        choices, readings = choices._replace(counts_from=(count_from,)), lambda: {count_from}
    answer = (
        _answer(record, answer_fields, choices, readings)
        if choices.answer is None
        else choices.answer
    )
    used += [*choices.fields, *answer_fields, "mc2_targets"]
    # GPQA keeps some seventy columns of its reviewers' notes beside each question.
    has_notes = choices.fields[0] in _RIGHT_COLUMNS
    how = f"Put its text into {name!r}"
    losses = unread_fields(record, used, question, choices.texts, how, has_notes)
    return Asked(question, choices.texts, answer, losses, record)


def _flattened(record: RowRecord) -> RowRecord:
    """Move the `stem` and choices that AI2's files nest in a question to the top of the row."""
    if not isinstance(nested := record.fields.get("question"), dict):
        return record
    inner = record.inner(nested).fields
    renamed = {"question" if name == "stem" else name: value for name, value in inner.items()}
    return dataclasses.replace(record, fields=record.fields | renamed)


def _choices_in(record: RowRecord) -> _Choices | None:
    if name := record.named(_LISTS):
        return _listed(record, name)
    wrong = [name for name in record.fields if _WRONG_COLUMN.fullmatch(name)]
    right, all_wrong = record.named(_RIGHT_COLUMNS), record.fields.get("incorrect answers")
    if right and isinstance(all_wrong, str):  # TruthfulQA's table.
        texts = _texts(record, [record.fields[right], *filter(str.strip, all_wrong.split(";"))])
        return _Choices(texts, [right, "incorrect answers", "correct answers"], answer=0)
    if right and wrong:
        names = [right, *wrong]
        return _Choices(_texts(record, [record.fields[name] for name in names]), names, answer=0)
    return _in_columns(record)


def _listed(record: RowRecord, name: str) -> _Choices:
    value = record.fields[name]
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        items = [record.inner(item).fields for item in value]
        value = {key: [item.get(key) for item in items] for key in ("label", "text")}
    if isinstance(value, list):
        return _without_letters(_Choices(_texts(record, value), [name]))
    if not isinstance(value, dict):
        raise record.error(
            f"'choices' must be a list of 2 to {MAX_CHOICES}, not {brief(value)}. Write them as a "
            "JSON list, or in the columns A, B, C and so on."
        )
    lists = {key.lower(): items for key, items in value.items() if isinstance(items, list)}
    if "text" in lists:  # As in ARC.
        labels = [str(label).strip() for label in lists.get("label", ()) if label is not None]
        return _Choices(_texts(record, lists["text"]), [name], labels or None)
    if {"choices", "labels"} <= lists.keys():  # TruthfulQA, as the hub has it.
        return _scored(record, name, lists["choices"], lists["labels"])
    if name in ("mc1_targets", "target_scores"):
        return _scored(record, name, list(value), list(value.values()))
    return _Choices(_texts(record, list(value.values())), [name], list(value))


def _scored(record: RowRecord, name: str, texts: list[Any], scores: list[Any]) -> _Choices:
    if len(texts) != len(scores) or scores.count(1) != 1 or scores.count(0) != len(scores) - 1:
        raise record.error(f"{name!r} must score one choice 1, and the others 0. Remove the row.")
    return _Choices(_texts(record, texts), [name], answer=scores.index(1))


def _in_columns(record: RowRecord) -> _Choices | None:
    columns: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_COLUMN.fullmatch, record.fields)):
        columns.setdefault(match[1] or "", {})[match[2]] = match[0]
    for prefix, names in columns.items():
        keys = _keys_in_order(set(names))
        if len(keys) < 2 or (not prefix and not keys[0].isalpha()):
            continue
        fields = [names[key] for key in keys]
        texts = _texts(record, [record.fields[field] for field in fields])
        while texts and not texts[-1]:  # A table has the columns of its widest question.
            texts.pop()
        labels = keys[: len(texts)] if keys[0] == "a" else None
        # COPA counts choice1 as 0, and WinoGrande counts option1 as 1.
        return _Choices(texts, fields, labels, counts_from=(0,) if keys[0] == "0" else (0, 1))
    return None


def _keys_in_order(keys: set[str]) -> list[str]:
    """Return the keys in order if they run on from a, 0 or 1 with no gap, and else nothing."""
    numbers = list(map(str, range(len(keys) + 1)))
    runs = (list(string.ascii_lowercase[: len(keys)]), numbers[:-1], numbers[1:])
    return next((run for run in runs if set(run) == keys), [])


def _without_letters(choices: _Choices) -> _Choices:
    """Take off `(A)`, `B)` or `C.` if every choice starts with its own letter, as in AGIEval."""
    prefixes = list(filter(None, map(_LETTER_PREFIX.match, choices.texts)))
    letters = [prefix[1].upper() for prefix in prefixes]
    if letters != list(string.ascii_uppercase[: len(choices.texts)]):
        return choices
    return choices._replace(texts=[p.string[p.end() :] for p in prefixes])


def _texts(record: RowRecord, values: list[Any]) -> list[str]:
    return [
        str(value) if type(value) in (int, float) else record.text(value, "a choice").strip()
        for value in values
    ]


def _answer(
    record: RowRecord,
    answer_fields: list[str],
    choices: _Choices,
    readings: Callable[[], set[_Reading]],
) -> int:
    """Return the one choice that all of a row's answer fields can mean."""
    main = record.named(answer_fields) or answer_fields[0]
    value = record.fields[main]
    by_label, by_reading = _by_label(value, choices), _by_reading(value, choices)
    meant = by_label.union(*by_reading.values())
    for name in answer_fields if meant else ():
        other = record.fields[name]
        # Beside the answer, a `label` may be of something else, and then names no choice.
        if possible := _by_label(other, choices).union(*_by_reading(other, choices).values()):
            if meant.isdisjoint(possible):
                raise record.lost(name, f"It names another choice than {main!r}. Correct one")
            meant &= possible
    if choices.labels:
        meant = meant & by_label or meant
    if len(meant) > 1 and not by_label:
        meant = meant & {n for reading in readings() for n in by_reading.get(reading, ())} or meant
    if len(meant) == 1:
        return meant.pop()
    problem = "could mean more than one choice" if meant else "names no choice"
    raise record.error(
        f"the answer {brief(value)} {problem}. Give its letter or label. To say whether numbers "
        f"count from 0 or from 1, use {record.way_to_set('count_from', '1')}."
    )


def _by_label(value: object, choices: _Choices) -> set[int]:
    labels = [label.upper() for label in choices.labels or string.ascii_uppercase]
    return _places(_spelled(value).upper().strip("()"), labels[: len(choices.texts)])


def _by_reading(value: object, choices: _Choices) -> dict[_Reading, set[int]]:
    """Map each way to read an answer, other than as a label, to the choices that it then names."""
    answer, numbers = _spelled(value), range(len(choices.texts))
    unlettered = answer[prefix.end() :] if (prefix := _LETTER_PREFIX.match(answer)) else answer
    by_text = _places(answer, choices.texts) or _places(unlettered, choices.texts)
    named: dict[_Reading, set[int]] = {None: by_text}
    if answer.isdecimal() and len(answer) <= 2 and not _by_label(value, choices):
        named |= {
            first: {int(answer) - first}.intersection(numbers) for first in choices.counts_from
        }
        # Where the layout surely counts from 0, a JSON number is an index, not a choice's text.
        if not isinstance(value, str) and choices.counts_from == (0,) and named[0]:
            del named[None]
    return named


def _readings_of(records: Iterator[RowRecord]) -> set[_Reading]:
    """Return the ways of reading an answer under which every row of a file names a choice."""
    readings: set[_Reading] = {0, 1, None}
    for record in map(_flattened, records):
        value, choices = record.first(_ANSWERS), _choices_in(record)
        if choices and not _by_label(value, choices):
            readings &= {reading for reading, named in _by_reading(value, choices).items() if named}
    return readings


def _spelled(value: object) -> str:
    """Return a value as text, with `2.0` as `2`.

    pandas writes a column of whole numbers as floats once it has held a missing value.
    """
    is_whole = isinstance(value, float) and value.is_integer()
    return str(int(value) if is_whole else value).strip()  # type: ignore[call-overload]


def _places(wanted: str, names: list[str]) -> set[int]:
    return {number for number, name in enumerate(names) if name == wanted}
