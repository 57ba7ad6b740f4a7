"""The sets for which a model writes: answers, which are scored, and samples, which are not."""

import collections
import functools
import itertools
import numbers
import re
import statistics
from collections.abc import Callable, Iterable, Mapping

from pinfold.data.prompts import Prompt
from pinfold.data.sets import Posed
from pinfold.engines.runtime import Loaded
from pinfold.spec.errors import PinfoldError, brief
from pinfold.spec.evaluation import Answers, Samples
from pinfold.spec.loading import with_options
from pinfold.spec.signature import Call
from pinfold.work.evaluate.sheet import Sheet

Judge = Callable[[str, Posed], Mapping[str, float]]


def score_answers(loaded: Loaded, rows: Iterable[Posed], settings: Answers, sheet: Sheet) -> None:
    """With several samples of a prompt, its score is their mean."""
    judge = _own(settings) if settings.function else functools.partial(_match, settings.pattern)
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


def _own(settings: Answers) -> Judge:
    function = with_options(Call.of_answers(settings))

    def judge(text: str, posed: Posed) -> dict[str, float]:
        returned = function(text, dict(posed.prompt.row))
        named = returned if isinstance(returned, Mapping) else {"score": returned}
        scores = {}
        for name, value in named.items():
            value = value.item() if getattr(value, "shape", None) == () else value
            if value is None and named is returned:  # It does not apply to this row.
                continue
            if not (isinstance(value, numbers.Real) and re.fullmatch(r"(?!count$)\w+", str(name))):
                raise PinfoldError(
                    f"{settings.function} returned {brief(returned)} for {posed.prompt.where}. "
                    "Return a number, or numbers under names of letters and _, other than count."
                )
            scores[str(name)] = float(value)
        return scores

    return judge
