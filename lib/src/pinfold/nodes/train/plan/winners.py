"""Refusing to go on from a winner's state under another candidate's settings."""

from collections.abc import Sequence
from typing import cast

from pinfold.graph.planning.resolver import Resolver
from pinfold.nodes.train.spec.run import Run
from pinfold.project.ids.differences import flat_settings
from pinfold.spec.errors import InputError, brief
from pinfold.spec.node import split_reference

_OWN_TO_A_STAGE = ("suffix", "train.init", "train.steps", "train.epochs", "train.tokens")


def _check_settings(run: Run, best: str, candidates: Sequence[Run], winner: Run | None) -> None:
    """Refuse to take a winner's whole state under another candidate's settings.

    While there is no `winner`, only a run that matches no candidate is refused.
    """
    rivals = [flat_settings(candidate) | candidate.locations for candidate in candidates]
    used = flat_settings(run) | run.locations
    paths = (path for path in dict.fromkeys(path for rival in rivals for path in rival))
    swept = [
        path
        for path in paths
        if not path.startswith(_OWN_TO_A_STAGE)
        and len({repr(rival.get(path)) for rival in rivals}) > 1
    ]
    possible = [flat_settings(winner) | winner.locations] if winner else rivals
    apart = [[path for path in swept if rival.get(path) != used.get(path)] for rival in possible]
    if all(apart):
        path = apart[0][0]
        has = (
            f"{winner.label}, has {brief(possible[0].get(path))}" if winner else "will have another"
        )
        raise InputError(
            f"{run.label} goes on from the state of {best} with {path} = {brief(used.get(path))}, "
            f"and the winner{', ' if winner else ' '}{has}. Make it with `derive`, as in "
            'winner.derive({"name": ..., "train.init": ...}), and name there what is to differ.'
        )


def check_goes_on(resolver: Resolver, name: str, is_early: bool = False) -> None:
    """Check a run that takes the whole state of a winner. `is_early` means none is known yet."""
    nodes = resolver.graph.nodes
    run = cast(Run, nodes[name])
    parent = split_reference(run.references.get("train.init.run", ""))[0]
    if run.derived or run.get("train.init.load") != "state":
        return
    # A parent that was derived passes its winner's settings on.
    derived = nodes[parent].derived if parent in nodes else None
    best = split_reference(derived.best)[0] if derived else parent
    behind = (nodes.get(candidate) for candidate in resolver.graph.names_behind(best))
    candidates = [node for node in behind if isinstance(node, Run)]
    is_open = is_early and (derived or resolver.graph.can_grow)  # More candidates may follow.
    if len(candidates) > 1 and not is_open:
        winner = None if is_early else resolver.winner_behind(parent)
        settled = resolver.settled(winner) if winner and winner in nodes else None
        _check_settings(run, parent, candidates, settled if isinstance(settled, Run) else None)
