"""The sets for which a model writes: answers, which are scored, and samples, which are not."""

import collections
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pinfold.data.chat.reasoning import REASONING_DID_NOT_END
from pinfold.data.sets.answers import final_answer, is_among, values_of
from pinfold.data.sets.prompts import Prompt
from pinfold.inference.generation import Completion
from pinfold.inference.runtime import Loaded
from pinfold.nodes.evaluate.rows import Posed
from pinfold.nodes.evaluate.spec import Answers, Samples
from pinfold.nodes.evaluate.work.judge_process import OwnJudge
from pinfold.nodes.evaluate.work.sheet import Sheet
from pinfold.nodes.evaluate.work.voting import Vote, majority_accuracy, pass_at
from pinfold.spec.sampling import Sampling

_UNPARSED = "no answer could be parsed from the reply, which counts as wrong"
_NONE_PARSED = (
    "accuracy is 0 because no answer could be parsed from any reply. Read the replies in rows/, "
    "and set pattern or max_tokens"
)


def score_answers(
    loaded: Loaded,
    rows: Iterable[Posed],
    settings: Answers,
    sheet: Sheet,
    own_judge: OwnJudge | None = None,
) -> None:
    """Score what a model writes for each row. A row's score is the mean over its samples."""

    def judge(completion: Completion, posed: Posed) -> Mapping[str, float]:
        if own_judge:
            return own_judge(completion.text, dict(posed.prompt.row), str(posed.prompt.where))
        return _compare(completion.reply, posed.answers, settings)

    rows, again = itertools.tee(rows)
    written = loaded.sample((posed.prompt for posed in again), settings)
    never_parsed = 0
    for number, (posed, (prompt, completions)) in enumerate(zip(rows, written, strict=True), 1):
        sample_scores = collections.defaultdict(list)
        for completion in completions:
            for name, value in judge(completion, posed).items():
                sample_scores[name].append(value)
        scores = {name: statistics.fmean(values) for name, values in sample_scores.items()}
        verdicts = sample_scores.get("accuracy", [])
        if len(verdicts) == settings.count > 1:
            parsed = sample_scores.get("parsed", [])
            scores |= _over_samples(completions, verdicts, parsed, settings) | scores
        sheet.notes.update([*posed.losses, *_notes_on(completions)])
        if not own_judge and scores.get("parsed", 1) < 1:
            sheet.notes[_UNPARSED] += 1
            never_parsed += not scores["parsed"]
        texts, more = [one.text for one in completions], _probabilities(completions, settings)
        sheet.add(number, scores, prompt=prompt.shown, answers=posed.answers, texts=texts, **more)
    if never_parsed and never_parsed == sheet.rows:
        sheet.notes[_NONE_PARSED] = sheet.notes.pop(_UNPARSED)


def keep_samples(loaded: Loaded, rows: Iterable[Prompt], settings: Samples, sheet: Sheet) -> None:
    for number, (prompt, completions) in enumerate(loaded.sample(rows, settings), 1):
        details = {
            "texts": [completion.text for completion in completions],
            "tokens": [completion.tokens for completion in completions],
            "stopped": [completion.stopped for completion in completions],
        }
        sheet.add(
            number, {}, prompt=prompt.shown, **details | _probabilities(completions, settings)
        )


def _probabilities(completions: Sequence[Completion], settings: Sampling) -> dict[str, list[Any]]:
    """Return the fields with log-probabilities, each as a list over the samples, if asked for."""
    rows = [completion.probabilities() for completion in completions]
    return {name: [row[name] for row in rows] for name in rows[0] if settings.keeps_log_probs}


def _over_samples(
    completions: Sequence[Completion],
    verdicts: Sequence[float],
    parsed: Sequence[float],
    settings: Answers,
) -> dict[str, float]:
    """Return a row's pass@k, and its majority vote where the harness has parsed the answers."""
    right = sum(verdict == 1 for verdict in verdicts)
    scores = {f"pass_at_{k}": pass_at(k, right, settings.count) for k in settings.pass_ks}
    if settings.function:
        return scores
    votes = [
        Vote(_answer_in(completion.reply, settings), bool(verdict))
        for completion, verdict, is_parsed in zip(completions, verdicts, parsed, strict=True)
        if is_parsed
    ]
    is_same = str.__eq__ if settings.as_text else lambda ours, theirs: is_among(ours, [theirs])
    return scores | {"majority_accuracy": majority_accuracy(votes, is_same)}


def _notes_on(completions: Sequence[Completion]) -> Iterator[str]:
    if any(completion.is_reasoning for completion in completions):
        yield REASONING_DID_NOT_END
    if not all(completion.stopped for completion in completions):
        yield "the answer was cut off at its limit"


def _compare(reply: str, answers: list[str], settings: Answers) -> dict[str, float]:
    scores: dict[str, float] = {}
    if settings.pattern is not None:
        scores["match"] = bool(re.search(settings.pattern, reply))
    if not answers:
        return scores
    answer = _answer_in(reply, settings)
    if settings.as_text:
        return {"accuracy": answer in answers, **scores, "parsed": bool(answer)}
    wants_a_number = all(map(values_of, answers))
    is_parsed = bool(values_of(answer) if wants_a_number else answer)
    return {"accuracy": is_among(answer, answers), **scores, "parsed": is_parsed}


def _answer_in(reply: str, settings: Answers) -> str:
    if settings.pattern is not None:
        match = re.search(settings.pattern, reply)
        reply = (match and match[1 if match.re.groups else 0]) or ""
    return reply.strip() if settings.as_text else final_answer(reply)
