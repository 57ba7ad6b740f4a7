"""The sets for which a model writes: answers, which are scored, and samples, which are not."""

import collections
import itertools
import re
import statistics
from collections.abc import Iterable, Mapping

from pinfold.data.prompts import Prompt
from pinfold.data.sets import Posed
from pinfold.engines.runtime import Loaded
from pinfold.spec.evaluation import Answers, Samples
from pinfold.work.evaluate.judge_process import OwnJudge
from pinfold.work.evaluate.sheet import Sheet


def score_answers(
    loaded: Loaded,
    rows: Iterable[Posed],
    settings: Answers,
    sheet: Sheet,
    own_judge: OwnJudge | None = None,
) -> None:
    """With several samples of a prompt, its score is their mean."""

    def judge(text: str, posed: Posed) -> Mapping[str, float]:
        if own_judge:
            return own_judge(text, dict(posed.prompt.row), posed.prompt.where)
        return _match(settings.pattern, text, posed)

    rows, again = itertools.tee(rows)
    written = loaded.sample((one.prompt for one in again), settings)
    for number, (posed, (prompt, completions)) in enumerate(zip(rows, written, strict=True), 1):
        found = collections.defaultdict(list)
        for completion in completions:
            for name, value in judge(completion.text, posed).items():
                found[name].append(value)
        is_cut = not all(one.stopped for one in completions)
        sheet.notes.update([*posed.losses, *["the answer was cut off at its limit"] * is_cut])
        scores = {name: statistics.fmean(values) for name, values in found.items()}
        texts = [one.text for one in completions]
        sheet.add(number, scores, prompt=prompt.shown, answers=posed.answers, texts=texts)


def keep_samples(loaded: Loaded, rows: Iterable[Prompt], settings: Samples, sheet: Sheet) -> None:
    for number, (prompt, completions) in enumerate(loaded.sample(rows, settings), 1):
        sheet.add(
            number,
            {},
            prompt=prompt.shown,
            texts=[one.text for one in completions],
            tokens=[one.tokens for one in completions],
            stopped=[one.stopped for one in completions],
        )


def _match(pattern: str | None, text: str, posed: Posed) -> dict[str, float]:
    if pattern is None:
        return {"accuracy": text.strip() in posed.answers}
    found = re.search(pattern, text)
    given = found and (found[1] if found.re.groups else found[0])
    is_right = {"accuracy": (given or "").strip() in posed.answers} if posed.answers else {}
    return is_right | {"match": bool(found)}
