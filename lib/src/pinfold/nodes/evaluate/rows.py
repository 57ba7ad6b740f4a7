"""The rows of an evaluation's sets, as far as they can be read without a model."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pinfold.data.formats.fields import texts_in, unread_fields
from pinfold.data.formats.readers import read_documents
from pinfold.data.formats.records import RowRecord, read_records
from pinfold.data.sets.answers import final_answer
from pinfold.data.sets.choices import Asked, read_questions, refuse_lettered_choices
from pinfold.data.sets.pair_layouts import read_pair
from pinfold.data.sets.prompts import Prompt, prompt_of, read_prompt
from pinfold.data.sources.files import files_of
from pinfold.data.sources.parts import Part
from pinfold.nodes.evaluate.spec import Answers, Choices, Evaluate, Samples
from pinfold.spec.errors import InputError, brief
from pinfold.spec.sources import Source

_ANSWERS = (
    *("target_scores", "answer", "answers", "target", "completion", "output", "response"),
    *("ideal", "solution"),
)
_TRUTH_VALUES = {True: ["True", "true", "Yes", "yes"], False: ["False", "false", "No", "no"]}


class Posed(NamedTuple):
    prompt: Prompt
    answers: list[str]
    """The accepted answers, any of which counts as right."""
    losses: list[str]
    """Notes on the row's fields that are not read."""


def read_set(node: Evaluate, split: str) -> Iterator[Any]:
    """Return a set's rows: texts, pairs as records, `Asked`, `Posed` or prompts, by its kind."""
    rows = _READERS[split.partition(".")[0]](node.sets[split])
    if (first := next(rows, None)) is None:
        raise InputError(f"{node.name}: {split} is empty. Give it rows, or remove it.")
    return itertools.islice(itertools.chain([first], rows), node.rows)


def prompts_in(source: Source) -> Iterator[tuple[RowRecord, Prompt]]:
    """Yield each record of a source with its prompt.

    A text file holds a prompt in each of its units, whereas a text file of chats or tasks holds
    JSON.
    """
    for record in read_records(source, "", has_plain_text=True):
        yield record, read_prompt(record, source.column)


def _texts(source: Source) -> Iterator[str]:
    for file in files_of(source):
        yield from (text for _, text in read_documents(Part(file), source) if text.strip())


def _pairs(source: Source) -> Iterator[RowRecord]:
    for record in read_records(source, ""):
        read_pair(record)  # Raises what is wrong with it.
        yield record


def _tasks(task: Choices) -> Iterator[Asked]:
    """Yield each question after its few-shot examples, in lm-evaluation-harness's format."""
    pool = read_questions(task.examples or task.source, "")
    examples = list(itertools.islice(pool, task.shots and task.shots + 1))
    for asked in read_questions(task.source, ""):
        others = [shot for shot in examples if shot[:2] != asked[:2]][: task.shots]
        if len(others) < task.shots:
            raise asked.record.error(
                f"the first rows of {(task.examples or task.source).path} hold {len(others)} "
                f"example(s) other than this question, and shots is {task.shots}. Lower that, "
                "or add examples."
            )
        opening = "".join(f"{shot.question} {shot.choices[shot.answer]}\n\n" for shot in others)
        yield asked._replace(question=opening + asked.question)


def _answers(settings: Answers) -> Iterator[Posed]:
    have_answers = None
    for record, prompt in prompts_in(settings.source):
        if settings.function:  # The scoring function gets the whole row.
            yield Posed(prompt, [], [])
            continue
        if not prompt.shown.strip():
            raise record.error(f"its {prompt.fields[0]!r} is empty. Fill it in, or remove the row.")
        refuse_lettered_choices(record, prompt.shown)
        written = _expected(record)
        answers = written if settings.as_text else list(map(final_answer, written))
        if have_answers is None:
            have_answers = bool(answers) or settings.pattern is None
        if bool(answers) != have_answers:
            needs = "every row needs an 'answer', unless a pattern only has to match in all"
            raise record.lacking(needs, "answer")
        used = [*prompt.fields, record.named(_ANSWERS) or "", "target", *prompt.variables]
        how = f"Put its text into {prompt.fields[0]!r}"
        yield Posed(prompt, answers, unread_fields(record, used, prompt.content, written, how))


def _expected(record: RowRecord) -> list[str]:
    """Return a row's right answers, as its file has them."""
    name = record.named(_ANSWERS)
    answers = record.fields[name] if name else []
    if isinstance(answers, dict) and name == "target_scores":  # BIG-bench's layout.
        answers = [text for text, score in answers.items() if score == 1]
    elif isinstance(answers, dict):  # SQuAD's texts, or TriviaQA's aliases.
        inner = record.inner(answers).fields
        answers = list(texts_in([inner.get(key) for key in ("text", "value", "aliases")]))
    texts = []
    for answer in answers if isinstance(answers, list) else [answers]:
        if isinstance(answer, bool):
            texts += _TRUTH_VALUES[answer]
        elif isinstance(answer, str | int | float):
            # pandas writes a column of whole numbers with a point once it has held a gap.
            text = str(answer)
            texts.append(text.removesuffix(".0") if isinstance(answer, float) else text.strip())
        else:
            raise record.error(f"an answer must be text or a number, not {brief(answer)}.")
    # MATH has no answer but the one that its solution marks. Any other solution is a comment.
    return [text for text in texts if text and (name != "solution" or final_answer(text) != text)]


def _samples(settings: Samples) -> Iterator[Prompt]:
    if settings.source:
        return (prompt for _, prompt in prompts_in(settings.source))
    return (prompt_of(prompt, f"Prompt {n}") for n, prompt in enumerate(settings.prompts, 1))


_READERS: dict[str, Callable[[Any], Iterator[Any]]] = {
    "texts": _texts,
    "pairs": _pairs,
    "tasks": _tasks,
    "answers": _answers,
    "samples": _samples,
}
