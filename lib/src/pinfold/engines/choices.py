"""The metrics of multiple-choice tasks."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.rows import spread_rows
from pinfold.data.tokens.questions import Question, Questions, wins

Score = Callable[[Questions, Sequence[int]], Iterable[tuple[Question, Any]]]
"""A function that yields each of these questions with its options' log-probabilities."""


def task_metrics(data: Prepared, eval_rows: int | None, score: Score) -> dict[str, float]:
    """Return the metrics of each task, and their means over each group of tasks."""
    groups = collections.defaultdict(list)
    for split, task in data.questions.items():
        kind, _, name = split.partition(".")
        if kind == "tasks":
            for metric, value in _scores(task, spread_rows(task.rows, eval_rows), score).items():
                for scope in {name, name.partition("/")[0]}:
                    groups[f"eval/tasks/{scope}/{metric}"].append(value)
    return {name: float(np.mean(groups[name])) for name in sorted(groups)}


def _scores(task: Questions, rows: Sequence[int], score: Score) -> dict[str, float]:
    totals = np.zeros(3)
    for question, sums in score(task, rows):
        means = sums / [option.scored.sum() for option in question.options]
        totals += [
            wins(sums, question.answer),
            wins(means, question.answer),
            -means[question.answer],
        ]
    return dict(zip(("accuracy", "accuracy_per_token", "loss"), totals / len(rows), strict=True))
