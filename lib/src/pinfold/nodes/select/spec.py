"""The node that stands for the best of several others."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar

from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Use, as_path
from pinfold.spec.node import Derived, Node, Reference, check_name, needs_of

_LOWER_IS_BETTER = ("loss", "error", "perplexity", "bits", "ter", "kl")
_HIGHER_IS_BETTER: tuple[str, ...] = (
    "accuracy",
    "precision",
    "recall",
    "pass",
    "f1",
    "margin",
    "auc",
    "parsed",
    "reward",
)
_HIGHER_IS_BETTER += ("acc", "match", "em", "mcc", "bleu", "chrf")  # lm-evaluation-harness's.


class Measuring(Node):
    """The base of the nodes that judge other nodes by a metric. They have no job."""

    has_job: ClassVar[bool] = False

    metric: str
    highest: bool
    """Whether a high value of the metric is good."""


class Choosing(Measuring):
    """The base of the nodes that stand for a winner."""

    def derive(self, changes: Mapping[str, object]) -> Any:
        """Return a node with the winner's settings and these changes, which must give it a name.

        An evaluation stands for the run that it scores.
        """
        if not isinstance(changes, Mapping) or "name" not in changes:
            raise InputError(
                f'{self.name}.derive takes settings by path, with a name: {{"name": "more", ...}}.'
            )
        first: Any = self
        while first.stands_for:
            path = first.stands_for[0]
            if not isinstance(path, Reference):
                raise InputError(f"{self.name}.derive needs candidates that are nodes, not {path}.")
            first = path.node
        if not first.has_job:
            raise InputError(f"{self.name}.derive needs runs or artifacts, not {first.label}.")
        marked = first.replace(derived=Derived(best=self.as_path(), changed=()))
        return marked.override(changes)


class Best(Choosing):
    """A node that stands for the winner among its candidates. It makes nothing of its own."""

    kind: ClassVar[str] = "pinfold.nodes.select.plan:SelectKind"

    candidates: Annotated[tuple[str, ...], Use.PATH]

    def _check(self) -> None:
        check_name(self.name)

    @property
    def stands_for(self) -> tuple[str, ...]:
        return self.candidates

    def check_needs(self, known: Mapping[str, Node]) -> None:
        candidates = [known[name] for name in needs_of(self) if name in known]
        if len({candidate.trains for candidate in candidates if candidate.has_job}) > 1:
            raise InputError(f"{self.name} has runs and artifacts as candidates. Give it one kind.")


def best(
    candidates: Iterable[Node],
    metric: str = "eval/loss",
    *,
    highest: bool | None = None,
    name: str | None = None,
) -> Best:
    """Return a node that stands for the candidate with the best final value of a metric.

    Candidates that differ only in their seeds count by their mean. One that diverged is left out.

    `highest` may be left out where the metric's name says it, as a loss or an accuracy does.
    """
    nodes = list(candidates) if isinstance(candidates, Iterable) else []
    if not nodes or not all(isinstance(node, Node) for node in nodes):
        raise InputError(f"best takes a list of runs or artifacts, not {brief(candidates)}.")
    highest = direction_of("best", metric, highest)
    name = name or _name_of_best([node.name for node in nodes], metric)
    return Best(name=name, candidates=tuple(map(as_path, nodes)), metric=metric, highest=highest)


def direction_of(caller: str, metric: str, highest: bool | None) -> bool:
    """Return whether a high value of a metric is good: `highest`, or else what its name says."""
    if not isinstance(metric, str):
        raise InputError(
            f'{caller} takes the name of a metric, such as "eval/loss": {brief(metric)}.'
        )
    if metric.startswith("throughput/") and caller != "best":
        raise InputError(
            f"{caller} cannot decide by {metric}, which depends on the clock. For speed, use "
            "`launch.py tune`."
        )
    if highest is None and (highest := is_high_good(metric)) is None:
        raise InputError(
            f"{caller} cannot tell whether a high {metric} is good. Pass highest=True or False."
        )
    return highest


def is_high_good(metric: str) -> bool | None:
    """Return whether a high value of a metric is good, or None if its name does not say.

    Only the last word counts: a high accuracy is good, and a high accuracy_drop is not.
    """
    stem = re.split("_per_|_with_|_at_[0-9]+$|_norm$", metric.lower().rpartition("/")[2])[0]
    word = re.split("[^a-z0-9]+", stem)[-1]
    if word == "reward" and stem.startswith("dpo_"):  # It only says how far a reply has moved.
        return None
    return word in _HIGHER_IS_BETTER if word in _HIGHER_IS_BETTER + _LOWER_IS_BETTER else None


def _name_of_best(names: list[str], metric: str) -> str:
    """Name a `Best` after the words that all its candidates' names start with.

    For a sweep, those are the name of its base run.
    """
    shared = []
    for words in zip(*(re.split(r"(?<!\de)-", name) for name in names), strict=False):
        if len(set(words)) > 1:
            break
        shared.append(words[0])
    by = [] if metric == "eval/loss" else [re.sub(r"\W+", "_", metric)]
    return "-".join(["best", *shared, *by])[:120]
