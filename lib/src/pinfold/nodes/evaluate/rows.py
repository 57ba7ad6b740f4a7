"""The rows of an evaluation's sets, as far as they can be read without a model."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pinfold.data.formats.fields import texts_in, unread_fields
from pinfold.data.formats.readers import read_documents
from pinfold.data.formats.records import Record, read_records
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
    pool = read_questions(task.examples or task.source, "")
    examples = list(itertools.islice(pool, task.shots and task.shots + 1))
    for asked in read_questions(task.source, ""):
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


def _expected(record: Record) -> list[str]:
    """Return a row's right answers, as its file has them."""
    name = record.named(_ANSWERS)
    given = record.fields[name] if name else []
    if isinstance(given, dict) and name == "target_scores":  # BIG-bench's.
        given = [text for text, score in given.items() if score == 1]
    elif isinstance(given, dict):  # SQuAD's texts, or TriviaQA's aliases.
        inner = record.inner(given).fields
        given = list(texts_in([inner.get(key) for key in ("text", "value", "aliases")]))
    texts = []
    for answer in given if isinstance(given, list) else [given]:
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
    return (prompt_of(one, f"Prompt {n}") for n, one in enumerate(settings.prompts, 1))


_READERS: dict[str, Callable[[Any], Iterator[Any]]] = {
    "texts": _texts,
    "pairs": _pairs,
    "tasks": _tasks,
    "answers": _answers,
    "samples": _samples,
}
