"""The rows of an evaluation's sets, as far as they can be read without a model."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pinfold.data.fields import unread_fields
from pinfold.data.files import files_of
from pinfold.data.layouts import read_pair
from pinfold.data.parts import Part
from pinfold.data.prompts import Prompt, prompt_of, read_prompt
from pinfold.data.readers import read_documents
from pinfold.data.records import Record, read_records
from pinfold.data.tasks import Asked, read_question
from pinfold.spec.data import Source
from pinfold.spec.errors import InputError, brief
from pinfold.spec.evaluation import Answers, Choices, Evaluate, Samples

_ANSWERS = ("answer", "answers", "target", "completion", "output", "response")


class Posed(NamedTuple):
    prompt: Prompt
    answers: list[str]
    """Any of them is right."""
    losses: list[str]


def read_set(node: Evaluate, split: str) -> Iterator[Any]:
    """Texts, pairs as records, `Asked`, `Posed` or prompts, by the kind of set."""
    rows = _READERS[split.partition(".")[0]](node.sets[split])
    if (first := next(rows, None)) is None:
        raise InputError(f"{node.name}: {split} is empty. Give it rows, or remove it.")
    return itertools.islice(itertools.chain([first], rows), node.rows)


def prompts_in(source: Source) -> Iterator[tuple[Record, Prompt]]:
    """A text file holds one for each of its units, where that of a chat or a task holds JSON."""
    for record in read_records(source, "", has_plain_text=True):
        yield record, read_prompt(record, source.column)


def _texts(source: Source) -> Iterator[str]:
    for file in files_of(source):
        yield from (text for _, text in read_documents(Part(file), source) if text.strip())


def _pairs(source: Source) -> Iterator[Record]:
    for record in read_records(source, ""):
        read_pair(record)  # Raises what is wrong with it.
        yield record


def _tasks(task: Choices) -> Iterator[Asked]:
    """Each after its examples, written as lm-evaluation-harness writes them."""
    pool = map(read_question, read_records(task.examples or task.source, ""))
    examples = list(itertools.islice(pool, task.shots and task.shots + 1))
    for asked in map(read_question, read_records(task.source, "")):
        others = [one for one in examples if one[:2] != asked[:2]][: task.shots]
        if len(others) < task.shots:
            raise asked.record.error(
                f"the first rows of {(task.examples or task.source).path} hold {len(others)} "
                f"example(s) other than this question, and shots is {task.shots}. Lower that, "
                "or add examples."
            )
        opening = "".join(f"{one.question} {one.choices[one.answer]}\n\n" for one in others)
        yield asked._replace(question=opening + asked.question)


def _answers(settings: Answers) -> Iterator[Posed]:
    have_answers = None
    for record, prompt in prompts_in(settings.source):
        if settings.function:  # It gets the whole row.
            yield Posed(prompt, [], [])
            continue
        if not prompt.shown.strip():
            raise record.error(f"its {prompt.fields[0]!r} is empty. Fill it in, or remove the row.")
        answers = _expected(record)
        if have_answers is None:
            have_answers = bool(answers) or settings.pattern is None
        if bool(answers) != have_answers:
            raise record.error(
                "every row needs an 'answer', unless none has one and a pattern only has to "
                f"match. This row has: {', '.join(list(record.fields)[:20])}."
            )
        used = [*prompt.fields, record.named(_ANSWERS) or "", *prompt.variables]
        how = f"Put its text into {prompt.fields[0]!r}"
        yield Posed(prompt, answers, unread_fields(record, used, prompt.content, answers, how))


def _expected(record: Record) -> list[str]:
    given = record.first(_ANSWERS)
    answers = [] if given is None else given if isinstance(given, list) else [given]
    for one in (one for one in answers if type(one) not in (str, int, float)):
        raise record.error(f"an answer must be text or a number, not {brief(one)}.")
    # pandas writes a column of whole numbers with a point once it has held a gap.
    texts = (str(int(a) if isinstance(a, float) and a.is_integer() else a) for a in answers)
    return list(filter(None, map(str.strip, texts)))


def _samples(settings: Samples) -> Iterator[Prompt]:
    if settings.source:
        return (prompt for _, prompt in prompts_in(settings.source))
    return (prompt_of(one, f"Prompt {n}") for n, one in enumerate(settings.prompts, 1))


_READERS: dict[str, Callable[[Any], Iterator[Any]]] = {
    "texts": _texts,
    "pairs": _pairs,
    "tasks": _tasks,
    "answers": _answers,
    "samples": _samples,
}
