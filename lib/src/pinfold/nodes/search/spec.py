"""The node that searches a grid for the best settings of a run or an artifact."""

import collections
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar

from pinfold.nodes.search.axes import Axis, Geometric, Linear
from pinfold.nodes.select.spec import Choosing, direction_of
from pinfold.nodes.select.variants import seed_of, seed_setting, subject_of, variant
from pinfold.nodes.train.spec.run import value_tag
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Positive, Range
from pinfold.spec.growing import MAX_GROWN, MAX_SEEDS, GrowingNode, joined_name
from pinfold.spec.node import Node, check_name

_MOST_NEIGHBOURS = 10_000
_PLACEMENT = ("execution", "checkpoints", "resources")


class Search(GrowingNode, Choosing):
    """A node that stands for the best point of a grid, which it finds round by round."""

    kind: ClassVar[str] = "pinfold.nodes.search.plan:SearchKind"

    base: object
    axes: dict  # type: ignore[type-arg]
    """Each axis by its setting's path. A list starts with the choice that is tried first."""
    seeds: Annotated[int, Range(at_least=1, at_most=MAX_SEEDS)]
    max_runs: Annotated[int, Range(at_least=1, at_most=MAX_GROWN)]
    max_gpu_hours: Positive | None

    def _check(self) -> None:
        check_name(self.name)
        if self.seeds > self.max_runs:
            raise InputError(
                f"{self.name} needs {self.seeds} runs for one point, and max_runs is "
                f"{self.max_runs}. Raise that."
            )
        if self.max_gpu_hours and not self.subject.trains:
            raise InputError(f"{self.name} trains nothing. Limit it with max_runs, not with hours.")
        if fixed := {"name", "suffix", "train.seed", "options.seed"} & self.axes.keys():
            raise InputError(
                f"{self.name} cannot search {min(fixed)}, which is no setting to tune. For several "
                "seeds at each point, pass seeds=."
            )
        for path in self.axes:
            if path.partition(".")[0] in _PLACEMENT:
                raise InputError(
                    f"{self.name} cannot search {path}, which cannot change a result. For speed, "
                    "use `launch.py tune`."
                )
        sizes = (len(axis) if isinstance(axis, list) else 3 for axis in self.axes.values())
        if (neighbours := math.prod(sizes) - 1) > _MOST_NEIGHBOURS:
            raise InputError(
                f"A point of {self.name} has {neighbours:,} neighbours, and the limit is "
                f"{_MOST_NEIGHBOURS:,}. Search fewer axes at once."
            )
        try:
            if not self.values_at((0,) * len(self.axes)):
                raise InputError("A whole number's start is outside its bounds once it is rounded.")
            self.nodes_at((0,) * len(self.axes))
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None

    @property
    def templates(self) -> list[Node]:
        return [self._base]

    @property
    def stands_for(self) -> tuple[str, ...]:
        """The first node that it tries, which stands in for the winner until that is known."""
        return (self.nodes_at((0,) * len(self.axes))[0].as_path(),)

    @property
    def most_jobs(self) -> int:
        return self.max_runs * self.jobs_per_run

    @property
    def jobs_per_run(self) -> int:
        """The number of jobs for one trial: two if its run has an evaluation, and otherwise one."""
        return 2 if self._base.has_job and self._base.stands_for else 1

    @property
    def varied(self) -> list[str]:
        """The paths of the settings that differ between its nodes."""
        return [*self.axes, *([seed_setting(self._base)] if self.seeds > 1 else [])]

    @functools.cached_property
    def subject(self) -> Any:
        """The run or artifact whose settings the axes name."""
        return subject_of(self._base)

    def values_at(self, point: tuple[int, ...]) -> dict[str, object] | None:
        """Return the settings at a point, or None if it lies past a bound."""
        values: dict[str, object] = {}
        for (path, axis), index in zip(self.axes.items(), point, strict=True):
            if isinstance(axis, list):
                values[path] = axis[index]
            elif (number := axis.at(index, self.subject.type_at(path).base is int)) is None:
                return None
            else:
                values[path] = number
        return values

    def nodes_at(self, point: tuple[int, ...]) -> list[Node]:
        """Return a node for each seed of a point. Raise InputError if its settings are invalid."""
        values = self.values_at(point) or {}
        tags = [
            self._choice_tags[path][index]
            if path in self._choice_tags
            else value_tag(path, value, 0)
            for (path, value), index in zip(values.items(), point, strict=True)
        ]
        if self.seeds == 1:
            return [variant(self._base, joined_name(self.name, *tags), values)]
        setting, first = seed_setting(self._base), seed_of(self._base)
        return [
            variant(self._base, joined_name(self.name, *tags, f"seed{n}"), values | {setting: n})
            for n in range(first, first + self.seeds)
        ]

    @property
    def _base(self) -> Node:
        assert isinstance(self.base, Node)
        return self.base

    @functools.cached_property
    def _choice_tags(self) -> dict[str, list[str]]:
        """The part of a name for each choice. Choices that would share one are numbered."""
        tags = {}
        for path, axis in self.axes.items():
            if isinstance(axis, list):
                plain = [value_tag(path, choice, n) for n, choice in enumerate(axis)]
                counts = collections.Counter(plain)
                tags[path] = [t if counts[t] == 1 else f"{t}.{n}" for n, t in enumerate(plain)]
        return tags


def search(
    base: Node,
    axes: Mapping[str, Geometric | Linear | Iterable[object]],
    metric: str = "eval/loss",
    *,
    name: str | None = None,
    highest: bool | None = None,
    seeds: int = 1,
    max_runs: int = 100,
    max_gpu_hours: float | None = None,
) -> Search:
    """Return a node that stands for the best settings of `base` on a grid.

    It moves until the best point beats all its neighbours, or until it reaches a limit. `axes`
    maps each setting's path to a `Geometric`, a `Linear` or a list of choices.
    """
    if not isinstance(base, Node) or not subject_of(base).has_job:
        raise InputError(f"search takes a run or an artifact as its base, not {brief(base)}.")
    if not isinstance(axes, Mapping) or not axes or not all(isinstance(p, str) for p in axes):
        raise InputError(
            'search takes axes by path, as in {"optimizer.lr": pf.Geometric(start=1e-3)}, not '
            f"{brief(axes)}."
        )
    return Search(
        name=joined_name("search", base.name) if name is None else name,
        base=base,
        axes={path: _as_axis(subject_of(base), path, axis) for path, axis in axes.items()},
        metric=metric,
        highest=direction_of("search", metric, highest),
        seeds=seeds,
        max_runs=max_runs,
        max_gpu_hours=max_gpu_hours,
    )


def _as_axis(subject: Node, path: str, given: object) -> Axis:
    """Return an axis. A list is checked, and starts with the base's own value if it has that."""
    if isinstance(given, Geometric | Linear):
        return given
    # A set is refused, since its order may differ from one launch to the next.
    is_list = isinstance(given, Iterable) and not isinstance(given, str | set | frozenset | Mapping)
    if not is_list or not (choices := list(given)):  # type: ignore[call-overload]
        raise InputError(
            f"The axis {path} must be a pf.Geometric, a pf.Linear or a list of choices, not "
            f"{brief(given)}."
        )
    if len(choices) > _MOST_NEIGHBOURS:
        raise InputError(f"The axis {path} has over {_MOST_NEIGHBOURS:,} choices. Give fewer.")
    field, own = subject.type_at(path), subject.get(path)
    # A choice that no point could take is a slip, and must not pass for an invalid point.
    is_plain_value = field.base in (int, float, bool, str) and not field.named
    checked = [field.check(choice, path) for choice in choices] if is_plain_value else choices
    for shown, count in collections.Counter(map(repr, checked)).items():
        if count > 1:
            raise InputError(f"The axis {path} lists {shown[:60]} {count} times. Keep one.")
    return sorted(checked, key=lambda choice: choice != own)
