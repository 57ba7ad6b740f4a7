"""The node that says whether a candidate is better than a baseline, over paired seeds."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, NoReturn

from pinfold.nodes.select.spec import Measuring, direction_of
from pinfold.nodes.select.variants import seed_of
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Range
from pinfold.spec.growing import MAX_SEEDS, GrowingNode
from pinfold.spec.node import Node, check_name

_USUAL_SEEDS = 5
_MOST_CANDIDATES = 100

Side = Node | list[Node]
"""A node that is made once for each seed, or a list of nodes that are taken as they are."""


class Compare(GrowingNode, Measuring):
    """A node whose result is a verdict on each candidate. It has no output for others to read."""

    kind: ClassVar[str] = "pinfold.nodes.compare.plan:CompareKind"

    baseline: object
    candidates: dict  # type: ignore[type-arg]
    """Each candidate's `Side`, by the name that the results give it."""
    seeds: Annotated[int, Range(at_least=2, at_most=MAX_SEEDS)]

    def _check(self) -> None:
        check_name(self.name)
        if not 0 < len(self.candidates) <= _MOST_CANDIDATES:
            raise InputError(f"{self.name} takes 1 to {_MOST_CANDIDATES} candidates.")
        for name in self.candidates:
            check_name(name, "candidate's name")
        for side in self.sides:
            if isinstance(side, Compare):
                side.as_path()
            if isinstance(side, Node) and side.has_job:
                seed_of(side)

    def as_path(self) -> NoReturn:
        raise InputError(
            f"{self.name} is a comparison, which has a verdict and no output. To act on its "
            "verdict, ask for it in a pf.Loop."
        )

    @property
    def sides(self) -> list[Any]:
        return [self.baseline, *self.candidates.values()]

    @property
    def templates(self) -> list[Node]:
        return [
            node for side in self.sides for node in (side if isinstance(side, list) else [side])
        ]

    @property
    def most_jobs(self) -> int:
        if isinstance(self.baseline, list):
            return sum(node.most_jobs for node in self.templates)
        choosing = sum(side.most_jobs for side in self.sides if not side.has_job)
        return choosing + self.seeded_jobs

    @property
    def seeded_jobs(self) -> int:
        """The most jobs that its own seeds take. A side that ends in an evaluation has two each."""
        return self.seeds * sum(2 if _may_be_an_evaluation(side) else 1 for side in self.sides)


def compare(
    *,
    baseline: Node | Iterable[Node],
    candidate: Node | Iterable[Any] | Mapping[str, Any],
    metric: str = "eval/loss",
    seeds: int | None = None,
    highest: bool | None = None,
    name: str = "comparison",
) -> Compare:
    """Return a node that runs a baseline and a candidate on the same seeds, and gives a verdict.

    A side may be a search. Two lists of nodes are paired by position instead. Several candidates
    go in a list, or in a dict by name, and are corrected for their number.
    """
    baseline_side = _as_side(baseline, name)
    candidates = _named_candidates(candidate, isinstance(baseline_side, list), name)
    if len({isinstance(side, list) for side in (baseline_side, *candidates.values())}) > 1:
        raise InputError(f"{name}: give a list of nodes on both sides, or on neither.")
    if isinstance(baseline_side, list):
        _check_lists(baseline_side, candidates, seeds, name)
        seeds = len(baseline_side)
    return Compare(
        name=name,
        baseline=baseline_side,
        candidates=candidates,
        metric=metric,
        highest=direction_of("compare", metric, highest),
        seeds=_USUAL_SEEDS if seeds is None else seeds,
    )


def _as_side(given: object, owner: str) -> Side:
    if isinstance(given, Node):
        return given
    nodes = list(given) if isinstance(given, Iterable) and not isinstance(given, set) else []
    if not nodes or not all(isinstance(node, Node) for node in nodes):
        raise InputError(f"A side of {owner} is a node or a list of nodes, not {brief(given)}.")
    return nodes


def _named_candidates(given: Any, are_lists: bool, owner: str) -> dict[str, Side]:
    if isinstance(given, Mapping):
        return {str(name): _as_side(side, owner) for name, side in given.items()}
    is_many = isinstance(given, Iterable) and not isinstance(given, str | set)
    listed = list(given) if is_many else [given]
    if are_lists and is_many and all(isinstance(item, Node) for item in listed):
        listed = [listed]
    sides = [_as_side(side, owner) for side in listed]
    names = [(side[0] if isinstance(side, list) else side).label for side in sides]
    if len(set(names)) < len(names):
        raise InputError(f"Two candidates of {owner} share a name. Give them in a dict by name.")
    return dict(zip(names, sides, strict=True))


def _check_lists(
    baseline: list[Node], candidates: Mapping[str, Any], seeds: int | None, owner: str
) -> None:
    for side in (baseline, *candidates.values()):
        if len(side) != len(baseline) or len(side) < 2:
            raise InputError(
                f"{owner} pairs its lists by position, so they need one length, of 2 or more. They "
                f"have {len(baseline)} and {len(side)} nodes."
            )
    if seeds not in (None, len(baseline)):
        raise InputError(f"{owner} takes its lists' nodes as they are. Leave out seeds.")


def _may_be_an_evaluation(side: Node) -> bool:
    if side.has_job:
        return bool(side.stands_for)
    candidates = [path.node for path in side.stands_for if hasattr(path, "node")]
    return not candidates or any(map(_may_be_an_evaluation, candidates))
