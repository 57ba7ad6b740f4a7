"""Explaining why a run that was trained before is about to train again."""

import shlex
from collections.abc import Iterator, Sequence

from pinfold.dispatch.plan import Plan
from pinfold.pins.differences import differences, facts
from pinfold.store.documents import Document
from pinfold.store.runs import Store

_WORDING = {
    "train": "the training data",
    "validation": "the validation data",
    "tokenizer": "the tokenizer",
    "init": "the initial checkpoint",
    "weights": "the pretrained weights",
    "code": "the task's code",
    "lock": "the lock",
    "harness tree": "the harness",
}


def explain_moved_ids(
    store: Store, plans: Sequence[Plan], experiment: str, scale: str
) -> Iterator[str]:
    """For each new run, how it differs from the most similar earlier one of its name."""
    new = [plan for plan in plans if plan.folder.status().record is None and not plan.parent]
    earlier: dict[str, list[Document]] = {}
    for run_id in store.run_ids() if new else []:
        record = store.run(run_id).status().record
        if record and (record.get("experiment"), record.get("scale")) == (experiment, scale):
            earlier.setdefault(record["name"], []).append(record)
    for plan in new:
        now = facts({"spec": plan.run.to_dict(), "inputs": plan.inputs})
        candidates = [
            (differences(facts(old), now), old) for old in earlier.get(plan.run.label, [])
        ]
        if not candidates:
            continue
        moved, old = min(candidates, key=lambda candidate: len(candidate[0]))
        causes = [f"{_WORDING[d.name]} changed" if d.name in _WORDING else str(d) for d in moved]
        yield f"{plan.run.label} was {old['id']} and is now {plan.id}: {'; '.join(causes)}."
        step = max(store.run(old["id"]).checkpoints.steps(), default=0)
        same_run = all(difference.section in ("packages", "harness") for difference in moved)
        if same_run and old["state"] != "diverged" and 0 < step < plan.run.train.total_steps:
            init = {"run": old["id"], "step": step, "load": "state"}
            flags = " ".join(f"--set train.init.{key}={value}" for key, value in init.items())
            yield f"  To go on from its step {step}: --only {shlex.quote(plan.run.name)} {flags}"
