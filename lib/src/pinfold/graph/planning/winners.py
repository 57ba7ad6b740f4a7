"""Runs that go on from a winner: giving them its settings, and refusing those that lack them."""

from collections.abc import Mapping, Sequence

from pinfold.nodes.function.spec import Artifact
from pinfold.nodes.train.spec.run import Run
from pinfold.project.ids.differences import flatten
from pinfold.project.ids.identity import deciding_settings
from pinfold.spec.errors import InputError, brief
from pinfold.spec.node import Node, split_reference
from pinfold.store.documents import Document, digest

_OWN_TO_A_STAGE = ("suffix", "train.init", "train.steps", "train.epochs", "train.tokens")


def recipe_of(name: str, nodes: Mapping[str, Node]) -> str:
    """Return a key that nodes share if they, and all that they read, differ only in seeds."""
    known: dict[str, str] = {}

    def key(name: str) -> str:
        if not isinstance(node := nodes.get(name), Run | Artifact):
            return name
        if name not in known:
            settings = {p: v for p, v in _settings(node).items() if p.split(".")[-1] != "seed"}
            made = {setting: split_reference(path) for setting, path in node.references.items()}
            paths = node.locations | {s: f"{key(n)}/{part}" for s, (n, part) in made.items()}
            declared = [[one.env, one.tools] for one in node.declarations.values()]
            changed = node.derived and node.derived.changed
            # These two reach an id through the node's inputs.
            others = [node.to_dict().get(setting) for setting in ("step", "execution")]
            known[name] = digest([settings, paths, declared, changed, others])
        return known[name]

    return key(name)


def check_goes_on(run: Run, best: str, candidates: Sequence[Run], winner: Run | None) -> None:
    """Refuse to take a winner's whole state under another candidate's settings.

    While there is no `winner`, only a run that matches no candidate is refused.
    """
    theirs, ours = [_settings(one) | one.locations for one in candidates], _settings(run)
    ours |= run.locations
    paths = (path for path in dict.fromkeys(path for one in theirs for path in one))
    swept = [
        path
        for path in paths
        if not path.startswith(_OWN_TO_A_STAGE) and len({repr(o.get(path)) for o in theirs}) > 1
    ]
    possible = [_settings(winner) | winner.locations] if winner else theirs
    apart = [[path for path in swept if one.get(path) != ours.get(path)] for one in possible]
    if all(apart):
        path = apart[0][0]
        has = (
            f"{winner.label}, has {brief(possible[0].get(path))}" if winner else "will have another"
        )
        raise InputError(
            f"{run.label} goes on from the state of {best} with {path} = {brief(ours.get(path))}, "
            f"and the winner{', ' if winner else ' '}{has}. Make it with `derive`, as in "
            'winner.derive({"name": ..., "train.init": ...}), and name there what is to differ.'
        )


def check_sections(node: Run | Artifact, first: Run | Artifact, winner: Run | Artifact) -> None:
    """Refuse a section of a derived node that would put the first candidate's value back."""
    changed = node.derived.changed if node.derived else ()
    ours, held, wanted = map(_settings, (node, first, winner))
    for path in ours:
        sections = [section for section in changed if path.startswith(f"{section}.")]
        if sections and path not in changed and held.get(path) == ours[path] != wanted.get(path):
            raise InputError(
                f"{node.label} sets all of {sections[0]}, with {path} = {brief(ours[path])} as in "
                f"{first.label}, and the winner has {brief(wanted.get(path))}. Change single "
                f'settings, by paths such as "{path}".'
            )


def _settings(node: Run | Artifact) -> Document:
    return dict(flatten(deciding_settings(node.to_dict())))
