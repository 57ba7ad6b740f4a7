"""How a search is planned. It has no job: planning it replays its rounds."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from pinfold.analysis.tables import counted
from pinfold.graph.planning.growth import GrowingKind, Progress, Rounds, refuse_overrides
from pinfold.graph.planning.plans import Waiting
from pinfold.graph.planning.resolver import Resolver
from pinfold.nodes.function.spec import Artifact
from pinfold.nodes.search.climbing import Climb, Point
from pinfold.nodes.search.pricing import Prices
from pinfold.nodes.search.spec import Search
from pinfold.nodes.select.measuring import check_candidates, measured_values
from pinfold.nodes.select.variants import subject_of
from pinfold.project.ids.differences import shown
from pinfold.spec.errors import InputError
from pinfold.spec.growing import as_json
from pinfold.spec.node import Node


class SearchKind(GrowingKind[Search]):
    verb = word = "search"

    def rounds(self, resolver: Resolver, node: Search, progress: Progress) -> Rounds:
        refuse_overrides(resolver, node, node.varied)
        yield from _Searching(resolver, node, progress).rounds()

    def preview(self, resolver: Resolver, name: str, waiting: Waiting[Search]) -> Waiting[Search]:
        check_candidates(resolver, waiting.node, waiting.waits_for)
        return super().preview(resolver, name, waiting)


class _Searching:
    """One replay of a search."""

    def __init__(self, resolver: Resolver, search: Search, progress: Progress) -> None:
        self._resolver, self._search, self._progress = resolver, search, progress
        choices = [len(axis) if isinstance(axis, list) else None for axis in search.axes.values()]
        self._climb = Climb(choices, self._exists)
        start = self._climb.best
        self._nodes: dict[Point, list[Node]] = {start: search.nodes_at(start)}
        self._invalid: dict[Point, str] = {}
        """Why each of these points cannot be made."""
        self._prices = Prices(self._run_at(start)) if search.max_gpu_hours else None
        self._runs, self._hours = 0, 0.0

    def rounds(self) -> Rounds:
        climb, limit = self._climb, None
        while not limit and (wanted := climb.next_round()):
            points, limit = self._within_limits(wanted)
            self._report(is_confirmed=False)
            if not points:
                break
            nodes = [node for point in points for node in self._nodes[point]]
            yield nodes
            climb.record(self._losses_at(points))
            if self._prices and not self._prices.are_known:
                self._price_first_run(self._prices)
        self._report(is_confirmed=climb.has_winner and not limit)
        if not climb.has_winner:
            search = self._search
            fix = f"Raise {limit}, or start" if limit else "Start"
            raise InputError(
                f"{search.name} has no winner: all {len(climb.losses)} points diverged, or have no "
                f"finite {search.metric}. {fix} from other values."
            )
        self._progress.winner = self._nodes[climb.best][0].label
        self._progress.message = self._conclusion(limit)

    def _exists(self, point: Point) -> bool:
        """Return whether a point is within the bounds, and has settings that can be run."""
        if point in self._nodes or point in self._invalid or not self._search.values_at(point):
            return point in self._nodes
        try:
            nodes = self._search.nodes_at(point)
            subject = subject_of(nodes[0])
            calls = [subject.call] if isinstance(subject, Artifact) else subject.calls.values()
            for call in calls:
                self._resolver.hasher.checked_options(call, must_import=False)
        except InputError as error:
            self._invalid[point] = str(error)
            return False
        self._nodes[point] = nodes
        return True

    def _run_at(self, point: Point) -> Any:
        return self._resolver.graph.as_grown(subject_of(self._nodes[point][0]))

    def _within_limits(self, wanted: Sequence[Point]) -> tuple[list[Point], str | None]:
        """Count in the first points that fit. Return them, and the limit that kept out the rest."""
        search, prices, taken = self._search, self._prices, list[Point]()
        for point in wanted if not prices or prices.are_known else wanted[:1]:
            hours = prices.of(self._run_at(point)) * search.seeds if prices else 0.0
            if self._runs + search.seeds > search.max_runs:
                return taken, "max_runs"
            if self._hours + hours > (search.max_gpu_hours or math.inf):
                if not self._runs:
                    raise InputError(
                        f"The first point of {search.name} takes {hours:.3g} H100-hours, and "
                        f"max_gpu_hours is {search.max_gpu_hours:g}. Raise that."
                    )
                return taken, "max_gpu_hours"
            self._runs, self._hours = self._runs + search.seeds, self._hours + hours
            taken.append(point)
        return taken, None

    def _price_first_run(self, prices: Prices) -> None:
        [start] = self._climb.losses
        if not (record := self._resolver.ended_record(subject_of(self._nodes[start][0]).label)):
            raise InputError(f"{self._search.name} needs a run that has diverged. Give it another.")
        prices.learn_from(record)
        self._hours = prices.of(self._run_at(start)) * self._search.seeds

    def _losses_at(self, points: Sequence[Point]) -> dict[Point, float]:
        """Return each point's mean over seeds, signed so that the lowest is the best."""
        # The best so far goes along, so that every round is checked to be comparable with it.
        compared = [*([self._climb.best] if self._climb.losses else []), *points]
        names = {point: [node.label for node in self._nodes[point]] for point in compared}
        every_name = [name for point in compared for name in names[point]]
        values = measured_values(self._resolver, self._search, every_name)
        sign = -1 if self._search.highest else 1
        # A mean over the seeds that survived would flatter settings that diverge.
        return {
            point: sign * statistics.fmean(values[name] for name in names[point])
            if all(name in values for name in names[point])
            else math.inf
            for point in points
        }

    def _value_at(self, point: Point) -> float | None:
        loss = self._climb.losses[point]
        return (-loss if self._search.highest else loss) if math.isfinite(loss) else None

    def _settings_at(self, point: Point) -> dict[str, Any]:
        values = self._search.values_at(point) or {}
        return {p: v.label if isinstance(v, Node) else as_json(v) for p, v in values.items()}

    def _report(self, is_confirmed: bool) -> None:
        search, climb, details = self._search, self._climb, self._progress.details
        points, order = details.get("points", []), list(climb.losses)
        points += [
            {
                "settings": self._settings_at(point),
                "nodes": [node.label for node in self._nodes[point]],
                "value": self._value_at(point),
            }
            for point in order[len(points) :]
        ]
        details.update(
            metric=search.metric,
            highest=search.highest,
            confirmed=is_confirmed,
            settings=self._settings_at(climb.best) if climb.has_winner else None,
            mean=self._value_at(climb.best) if climb.has_winner else None,
            points=points,
            route=[order.index(point) for point in climb.path],
        )
        self._progress.nodes_left = (search.max_runs - self._runs) * search.jobs_per_run
        if search.max_gpu_hours:
            details.update(gpu_hours_used=self._hours, max_gpu_hours=search.max_gpu_hours)

    def _conclusion(self, limit: str | None) -> str:
        search, climb = self._search, self._climb
        settings = self._settings_at(climb.best).items()
        over_seeds = f" over {search.seeds} seeds" if search.seeds > 1 else ""
        sentences = [
            f"The best of {counted(len(climb.losses), 'point')} is "
            f"{', '.join(f'{path}={shown(value)}' for path, value in settings)}, with "
            f"{search.metric} {self._value_at(climb.best):.5g}{over_seeds}."
        ]
        if limit:
            sentences.append(
                f"The optimum is not confirmed: the search has reached {limit}="
                f"{search.get(limit):g}. Raise that, and it goes on from the runs that exist."
            )
            return " ".join(sentences)
        neighbours = climb.neighbours()
        ties = sum(climb.losses.get(point) == climb.losses[climb.best] for point in neighbours)
        sentences.append(
            f"It ties with {ties} of its neighbours, and was tried first."
            if ties
            else "It beats all its neighbours."
        )
        bounded = {
            path: None
            for point in neighbours
            for path, index, best in zip(search.axes, point, climb.best, strict=True)
            if index != best and math.dist(point, climb.best) == 1 and not search.values_at(point)
        }
        if bounded:
            sentences.append(f"It lies at a bound of {' and '.join(bounded)}.")
        if invalid := [self._invalid[point] for point in neighbours if point in self._invalid]:
            sentences.append(
                f"{counted(len(invalid), 'point')} beside it cannot be run: {invalid[0]}"
            )
        return " ".join(sentences)
