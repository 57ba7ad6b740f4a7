"""Explaining why a node that was made before is about to be made again."""

import contextlib
import functools
from collections.abc import Mapping

from pinfold.analysis.tables import listed
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import job_kind_of
from pinfold.graph.planning.plans import AnyPlan
from pinfold.project.ids.closure import with_todays_fingerprints
from pinfold.project.ids.differences import Difference, differences, facts
from pinfold.spec.declarations import split_key
from pinfold.spec.errors import PinfoldError
from pinfold.store.records import Record
from pinfold.store.runs import Store

_WORDING = {
    "train": "the training data",
    "validation": "the validation data",
    "source": "the source",
    "names": "the names of the source's files",
    "tokenizer": "the tokenizer",
    "model": "the model",
    "init": "the initial checkpoint",
    "weights": "the pretrained weights",
    "code": "the experiment's code",
    "environment": "the second environment",
    "lock": "the lock",
    "harness tree": "the harness",
}
_DECLARED = {"inputs": "input", "env": "environment variable", "tools": "program"}
_IMPORTS = {"code": "experiment", "lock": "packages", "harness tree": "harness"}
_MOST_NAMED = 5


class History:
    """The store's records, each read at most once."""

    def __init__(self, context: LaunchContext) -> None:
        self._context = context

    @functools.cached_property
    def runs(self) -> list[Record]:
        return _records(self._context.store)

    @functools.cached_property
    def artifacts(self) -> list[Record]:
        return _records(self._context.store.artifacts)

    def explain(self, plan: AnyPlan) -> list[str]:
        """Return how a new node differs from the closest earlier node of its name, with advice."""
        if plan.folder.status().record is not None:
            return []
        identity = (self._context.project.name, self._context.scale, plan.node.label)
        new_facts = facts({"spec": plan.node.to_dict(), "inputs": plan.inputs})
        kind = job_kind_of(plan.node)
        parent = kind.header(plan).get("lineage")
        candidates = [
            (differences(facts(old), new_facts), old)
            for old in (self.runs if plan.node.trains else self.artifacts)
            if (old.get("experiment"), old.get("scale"), old["name"]) == identity
            # A run that continues an earlier run of the same name is meant to differ from it.
            and old["id"] != (parent and parent["id"])
        ]
        if not candidates:
            return []
        _, old = min(candidates, key=lambda candidate: len(candidate[0]))
        # An explanation must not stop a launch, so the recorded fingerprints will do.
        with contextlib.suppress(PinfoldError, OSError):
            old = with_todays_fingerprints(old, self._context.store)
        changes = differences(facts(old), new_facts)
        causes = "; ".join(dict.fromkeys(_cause(change, old, plan) for change in changes))
        lines = [f"{plan.node.label} was {old['id']} and is now {plan.id}: {causes}."]
        return lines + kind.advice(self._context, plan, old, changes)


def _records(store: Store) -> list[Record]:
    return list(filter(None, (store.run(run_id).status().record for run_id in store.run_ids())))


def _cause(change: Difference, old: Record, plan: AnyPlan) -> str:
    kind, name = split_key(type(plan.node), change.name)
    if kind:
        return f"the {_DECLARED[kind]} {name} changed"
    if change.name == "placement":
        return f"its random draws follow its placement, which was {change.a} and is {change.b}"
    split = ".".join(change.name.split(".")[:2])
    was_set, is_set = split in old.get("sets", {}), split in plan.header.get("sets", {})
    if was_set or is_set:
        return f"{split} {'changed' if was_set and is_set else 'is new' if is_set else 'is gone'}"
    if change.section == "settings" or change.name not in _WORDING:
        return str(change)
    part, named = _IMPORTS.get(change.name), ""
    if part and plan.imports and "imports" in old:
        before, after = old["imports"], plan.imports.describe()
        parts = [part, "lab"] if part == "experiment" else [part]
        changes = (_changed(before.get(p, {}), after.get(p, {}), p == "packages") for p in parts)
        named = ", ".join(filter(None, changes))
    return f"{_WORDING[change.name]} changed" + (f" ({named})" if named else "")


def _changed(old: Mapping[str, str], new: Mapping[str, str], with_values: bool) -> str:
    names = [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
    if with_values:
        names = [f"{name} {old.get(name, 'none')} -> {new.get(name, 'none')}" for name in names]
    return listed(names, _MOST_NAMED)
