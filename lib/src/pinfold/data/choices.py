"""The layouts in which multiple-choice questions are published."""

import dataclasses
import functools
import re
import string
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pinfold.data.asking import PASSAGES, read_asked
from pinfold.data.fields import unread_fields
from pinfold.data.records import Record, read_records
from pinfold.spec.data import Source
from pinfold.spec.errors import brief

MAX_CHOICES = 26
_QUESTIONS = ("question", "query", "context", "ctx", "prompt", "problem", "goal", "input")
_LISTS = ("choices", "options", "endings", "mc1_targets", "target_scores")
_ANSWERS = (
    *("answer", "label", "gold", "answerkey", "answer_key", "answer_idx", "answer_index"),
    *("correct", "correct_answer_num", "cop", "target"),
)
_COLUMN = re.compile(r"((?:choice|option|ending|answer|mc_answer|ans|sol|op)[ _]?)?([a-z]|\d\d?)")
"""This matches the name of a column with one choice, such as `B`, `option_b` or `ans1`."""
_RIGHT_COLUMNS = ("correct answer", "correct_answer", "best answer")
_WRONG_COLUMN = re.compile(r"incorrect[ _]answer([ _]?\d+)?|distractor\d+")
_LETTER_PREFIX = re.compile(r"\(?([A-Za-z])\s?(?:\)|[.:]\s|\uff0e|\u3001)\s*(?=\S)")


class Asked(NamedTuple):
    question: str
    choices: list[str]
    answer: int
    losses: list[str]
    record: Record


class _Choices(NamedTuple):
    texts: list[str]
    fields: list[str]
    """These are the fields of the row that they come from."""
    labels: list[str] | None = None
    """The answer names a choice by one of these, if the file has its own."""
    answer: int | None = None
    """In some layouts, the choices themselves say which is right."""
    first_number: int | None = 0
    """An answer of this number is the first choice. None if the layout leaves that open."""


def read_questions(source: Source, split: str) -> Iterator[Asked]:
    @functools.cache
    def first_number() -> int | None:
        return _counted_from(read_records(source, split))

    for record in read_records(source, split):
        yield _question_in(_flattened(record), source.count_from, first_number)


def _question_in(
    record: Record, count_from: int | None, first_number: Callable[[], int | None]
) -> Asked:
    name, choices = record.named(_QUESTIONS), _choices_in(record)
    given = [field for field in _ANSWERS if field in record.fields]
    if not (name and choices and (given or choices.answer is not None)):
        lacked = "question" if not name else "answer" if choices else "choices"
        needs = "a task's row needs the fields 'question', 'choices' and 'answer'"
        raise record.lacking(needs, lacked)
    if not 2 <= len(choices.texts) <= MAX_CHOICES:
        raise record.error(
            f"'choices' must be a list of 2 to {MAX_CHOICES}, not {brief(choices.texts)}."
        )
    question, used = read_asked(record, name, (*PASSAGES, "text"))
    question = record.text(question, "the question").rstrip()
    if (answer := choices.answer) is None:
        first = choices.first_number if count_from is None else count_from
        answer = _answer(
            record, given, choices, (lambda: first) if first is not None else first_number
        )
    used += [*choices.fields, *given, "mc2_targets"]
    # GPQA keeps some seventy columns of its reviewers' notes beside each question.
    has_notes = choices.fields[0] in _RIGHT_COLUMNS
    how = f"Put its text into {name!r}"
    losses = unread_fields(record, used, question, choices.texts, how, has_notes)
    return Asked(question, choices.texts, answer, losses, record)


def _flattened(record: Record) -> Record:
    """AI2's own files nest the choices in the question, beside its `stem`."""
    if not isinstance(nested := record.fields.get("question"), dict):
        return record
    inner = record.inner(nested).fields
    renamed = {"question" if name == "stem" else name: value for name, value in inner.items()}
    return dataclasses.replace(record, fields=record.fields | renamed)


def _choices_in(record: Record) -> _Choices | None:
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


def _listed(record: Record, name: str) -> _Choices:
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


def _scored(record: Record, name: str, texts: list[Any], scores: list[Any]) -> _Choices:
    if len(texts) != len(scores) or scores.count(1) != 1 or scores.count(0) != len(scores) - 1:
        raise record.error(f"{name!r} must score one choice 1, and the others 0. Remove the row.")
    return _Choices(_texts(record, texts), [name], answer=scores.index(1))


def _in_columns(record: Record) -> _Choices | None:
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
        return _Choices(texts, fields, labels, first_number=0 if keys[0] == "0" else None)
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


def _texts(record: Record, values: list[Any]) -> list[str]:
    return [
        str(value) if type(value) in (int, float) else record.text(value, "a choice").strip()
        for value in values
    ]


def _answer(
    record: Record, given: list[str], choices: _Choices, first_number: Callable[[], int | None]
) -> int:
    """Return the one choice that all of a row's answer fields can mean."""
    value = record.fields[given[0]]
    meant = _meanings(record, value, choices, first_number)
    for name in given[1:] if meant else ():
        # Beside the answer, a `label` may be of something else, and then names no choice.
        if other := _meanings(record, record.fields[name], choices, first_number):
            if meant.isdisjoint(other):
                raise record.lost(name, f"It names another choice than {given[0]!r}. Correct one")
            meant &= other
    by_label = _places(_spelled(value).upper(), [one.upper() for one in choices.labels or ()])
    if len(meant := meant & by_label or meant) == 1:
        return meant.pop()
    problem = "could mean more than one choice" if meant else "names no choice"
    fix = "Give its letter, or its number counted from 0. If the file counts from 1, "
    fix += record.way_to_set("count_from", "1")
    if choices.labels:
        fix = f"Give one of its labels: {', '.join(choices.labels).upper()}"
    raise record.error(f"the answer {brief(value)} {problem}. {fix}.")


def _meanings(
    record: Record, value: object, choices: _Choices, first_number: Callable[[], int | None]
) -> set[int]:
    """Return each choice that a value can name, by label, letter, text or number."""
    given = _spelled(value)
    labels = [label.upper() for label in choices.labels or string.ascii_uppercase]
    named = _places(given.upper().strip("()"), labels[: len(choices.texts)])
    by_text = _places(given, choices.texts)
    if named or not given.isdecimal() or len(given) > 2 or labels[0].isdecimal():
        return named | by_text
    if (first := first_number()) is None:
        if by_text:
            return by_text
        raise record.error(
            f"the answer {given} may be counted from 0 or from 1, and the other rows do not show "
            f"which. To say it, {record.way_to_set('count_from', '0')}, or 1."
        )
    by_number = {int(given) - first} & set(range(len(choices.texts)))
    return by_number if isinstance(value, int | float) and by_number else by_number | by_text


def _counted_from(records: Iterator[Record]) -> int | None:
    """Return 0 if some answer is 0, or 1 if one is the number of choices, unless both occur."""
    signs = set()
    for record in map(_flattened, records):
        given, choices = _spelled(record.first(_ANSWERS)), _choices_in(record)
        if choices and given not in choices.texts:
            signs |= {
                first for first, sign in enumerate([0, len(choices.texts)]) if given == str(sign)
            }
    return signs.pop() if len(signs) == 1 else None


def _spelled(value: object) -> str:
    """pandas writes a column of whole numbers with a point once it has held a gap."""
    is_whole = isinstance(value, float) and value.is_integer()
    return str(int(value) if is_whole else value).strip()  # type: ignore[call-overload]


def _places(wanted: str, names: list[str]) -> set[int]:
    return {number for number, name in enumerate(names) if name == wanted}
