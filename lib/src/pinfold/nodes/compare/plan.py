"""How a comparison is planned. It has no job: planning it reads its seeds' results."""

from collections.abc import Mapping, Sequence

from pinfold.graph.planning.growth import GrowingKind, Progress, Rounds, refuse_overrides
from pinfold.graph.planning.plans import Waiting
from pinfold.graph.planning.resolver import Resolver
from pinfold.nodes.compare.spec import Compare
from pinfold.nodes.compare.verdicts import FIGURES, Verdict, explain, judge
from pinfold.nodes.select.measuring import check_candidates, measured_values
from pinfold.nodes.select.variants import seed_of, seed_setting, subject_of, variant
from pinfold.spec.errors import InputError
from pinfold.spec.growing import MAX_SEEDS, joined_name
from pinfold.spec.node import Node, Reference, nodes_behind


class CompareKind(GrowingKind[Compare]):
    verb = word = "compare"

    def rounds(self, resolver: Resolver, node: Compare, progress: Progress) -> Rounds:
        progress.details.update(metric=node.metric, verdict=None, comparisons=[])
        sides, seeds = node.sides, None
        if not isinstance(node.baseline, list):
            refuse_overrides(resolver, node, ["train.seed"] if node.may_add_runs else [])
            progress.nodes_left = node.seeded_jobs
            choosing = {side.label: side for side in sides if not side.has_job}
            if len(choosing) < len({repr(side) for side in sides if not side.has_job}):
                raise InputError(f"Two sides of {node.name} share a name. Give each its own.")
            results = yield list(choosing.values())
            winners = {name: result.node for name, result in zip(choosing, results, strict=True)}
            recipes = [side if side.has_job else winners[side.label] for side in sides]
            _check_recipes(resolver, node, recipes)
            seeds = seeds_of(node, recipes)
            sides = [
                [
                    variant(recipe, joined_name(name, f"seed{n}"), {seed_setting(recipe): n})
                    for n in seeds
                ]
                for name, recipe in zip(_stems(node), recipes, strict=True)
            ]
        progress.nodes_left = 0
        yield _distinct(node, [member for side in sides for member in side])
        names = [[member.label for member in side] for side in sides]
        values = measured_values(resolver, node, [name for side in names for name in side])
        for side in names:
            _refuse_repeats(resolver, node, side)
        _conclude(node, names, values, progress)
        progress.details["seeds"] = seeds
        if made_once := seeds and _runs_made_once(sides):
            progress.message += (
                f" {' and '.join(made_once)} had one seed, so that noise is not in the interval."
            )

    def preview(self, resolver: Resolver, name: str, waiting: Waiting[Compare]) -> Waiting[Compare]:
        # While searches go on, their first runs show whether the sides can be compared at all.
        graph, awaited = resolver.graph, waiting.waits_for
        firsts = [next(iter(graph.grown.get(side, ())), side) for side in awaited]
        check_candidates(resolver, waiting.node, firsts)
        return super().preview(resolver, name, waiting)


def _check_recipes(resolver: Resolver, comparison: Compare, recipes: Sequence[Node]) -> None:
    for recipe in recipes:
        if not recipe.has_job:
            raise InputError(f"{comparison.name}: {recipe.label} stands for no run or artifact.")
    given = [subject_of(recipe).replace(name="side") for recipe in recipes]
    baseline, *candidates = map(resolver.graph.as_grown, given)
    if any(
        side != given[0] and grown == baseline
        for side, grown in zip(given[1:], candidates, strict=True)
    ):
        raise InputError(
            f"--set makes two sides of {comparison.name} the same. Change them in launch.py."
        )


def seeds_of(comparison: Compare, recipes: Sequence[Node]) -> list[int]:
    """Return seeds that no side has seen.

    Settings that were chosen on a seed, by a search or by hand, look better on it than they are.
    """
    tried = [*recipes, *(node for side in comparison.sides for node in nodes_behind(side))]
    first = max(seed_of(node) for node in tried if node.has_job) + MAX_SEEDS
    return list(range(first, first + comparison.seeds))


def _stems(comparison: Compare) -> list[str]:
    """Return what each side's nodes are named after: the side itself, unless two share a name."""
    names = [side.name for side in comparison.sides]
    if len(set(names)) == len(names):
        return names
    roles = ["baseline", *(comparison.candidates if len(names) > 2 else ["candidate"])]
    return [joined_name(comparison.name, role) for role in roles]


def _distinct(comparison: Compare, members: Sequence[Node]) -> list[Node]:
    by_name: dict[str, Node] = {}
    for member in members:
        if by_name.setdefault(member.label, member) != member:
            raise InputError(
                f"Two different nodes of {comparison.name} are named {member.label}. Give each "
                "its own name."
            )
    return list(by_name.values())


def _refuse_repeats(resolver: Resolver, comparison: Compare, side: Sequence[str]) -> None:
    """Refuse a side that counts one result twice, which would narrow the interval."""
    folders, first_with_ids = resolver.folders, dict[tuple[str, ...], int]()
    for position, name in enumerate(side):
        if name not in folders:  # It needs a run that has diverged.
            continue
        # Two runs that reach the same weights share an evaluation, and are still two draws.
        names = (name, *resolver.graph.names_behind(name))
        ids = tuple(folders[other].location.name for other in names if other in folders)
        first = first_with_ids.setdefault(ids, position)
        if first != position:
            raise InputError(
                f"{comparison.name} would count one result twice: {side[first]} and {name} are the "
                "same node. Give each pair its own seed."
            )


def _conclude(
    comparison: Compare,
    names: Sequence[Sequence[str]],
    values: Mapping[str, float],
    progress: Progress,
) -> None:
    baseline, *candidates = ([values.get(name) for name in side] for side in names)
    verdicts: dict[str, Verdict] = {
        name: judge(baseline, side, comparison.highest, len(candidates))
        for name, side in zip(comparison.candidates, candidates, strict=True)
    }
    words = {verdict["verdict"] for verdict in verdicts.values()}
    is_one = len(verdicts) == 1
    progress.final = {
        figure if is_one else f"{name}/{figure}": verdict[figure]  # type: ignore[literal-required]
        for name, verdict in verdicts.items()
        for figure in FIGURES
    }
    diverged = [name for side in names for name in side if name not in values]
    progress.details.update(
        verdict="better" if "better" in words else "unclear" if "unclear" in words else "worse",
        seeds_needed=next(iter(verdicts.values()))["seeds_needed"] if is_one else None,
        diverged=diverged,
        comparisons=[{"candidate": name, **verdict} for name, verdict in verdicts.items()],
    )
    first = comparison.baseline
    is_named = isinstance(first, Node) and first.label not in verdicts
    against = first.label if isinstance(first, Node) and is_named else "the baseline"
    sentences = [
        explain(
            verdict, name if is_named or not is_one else "the candidate", against, comparison.metric
        )
        for name, verdict in verdicts.items()
    ]
    if not is_one:
        sentences.append(f"The intervals and p are corrected for {len(verdicts)} candidates.")
    if diverged:
        sentences.append(
            f"These diverged or have no finite result, and their pairs are not in the figures: "
            f"{', '.join(diverged)}."
        )
    progress.message = " ".join(sentences)


def _runs_made_once(sides: Sequence[Sequence[Node]]) -> list[str]:
    """Return the runs that only some sides start from. The seeds do not reach back to those."""
    read = [
        {
            path.node.label
            for setting, path in subject_of(side[0]).references.items()
            if isinstance(path, Reference)
            and setting != "derived.best"
            and any(behind.trains for behind in nodes_behind(path.node))
        }
        for side in sides
    ]
    return sorted(set.union(*read) - set.intersection(*read))
