"""`--reuse`: taking a finished run of another harness or other packages in place of a new one."""

import dataclasses
import datetime
import logging
import shlex
from collections.abc import Sequence

from pinfold.nodes.train.plan.plans import RunPlan
from pinfold.nodes.train.spec.run import Run
from pinfold.project.ids.closure import with_todays_fingerprints
from pinfold.project.ids.differences import Difference, differences, facts
from pinfold.project.ids.identity import deciding_settings
from pinfold.project.pins import harness
from pinfold.spec.errors import InputError
from pinfold.store.documents import digest, read_document, write_document
from pinfold.store.records import Record
from pinfold.store.runs import FINAL_STATES, Store

_CROSSED = ("harness", "lock", "drift")
_RESUMABLE = ("code", "placement")
"""The inputs after whose change a new run may well continue from the old run's checkpoint."""
_log = logging.getLogger(__name__)


def _has_same_settings_and_data(old: Record, plan: RunPlan) -> bool:
    then, now = (
        {key: value for key, value in inputs.items() if key not in (*_CROSSED, "code")}
        for inputs in (old["inputs"], plan.inputs)
    )
    try:
        # Today's classes fill in the settings that its harness lacked.
        settings = deciding_settings(Run.from_dict(old["spec"]))
    except InputError:
        return False
    # Compare as JSON, in which 1 is not true, and a missing option is not a false one.
    return digest([settings, then]) == digest([deciding_settings(plan.run), now])


def _has_same_code(old: Record, plan: RunPlan) -> bool:
    """Return whether the experiment's own code is the same. `old` has today's fingerprints."""
    return old["inputs"].get("code") == plan.inputs.get("code")


def advice_after_change(
    store: Store, plan: RunPlan, earlier: Record, changes: Sequence[Difference]
) -> list[str]:
    """Return how an earlier run of this name could be taken or continued, if it can."""
    if earlier["state"] in FINAL_STATES:
        advice = "  Its settings, data and own code are the same, so --reuse would take that run."
        is_same = _has_same_settings_and_data(earlier, plan) and _has_same_code(earlier, plan)
        return [advice] if is_same else []
    for change in changes:
        if change.section not in ("packages", "harness") and change.name not in _RESUMABLE:
            return []
    step = max(store.run(earlier["id"]).checkpoints.steps(), default=0)
    if not 0 < step < plan.run.train.total_steps:
        return []
    init = {"run": earlier["id"], "step": step, "load": "state"}
    flags = " ".join(f"--set train.init.{key}={value}" for key, value in init.items())
    return [f"  To go on from its step {step}: --only {shlex.quote(plan.run.name)} {flags}"]


def reuse(plan: RunPlan, records: Sequence[Record]) -> bool:
    """Record the latest matching run as this plan's stand-in, and return whether there was one.

    Nothing is reused once the run has begun on today's code.
    """
    if plan.provisional or plan.reused_for or plan.folder.status().state != "planned":
        return False
    now = facts({"spec": plan.run.to_dict(), "inputs": plan.inputs})
    ended = [record for record in records if record["state"] in FINAL_STATES and record["attempts"]]
    for old in sorted(
        ended, key=lambda record: record["attempts"][-1].get("ended", ""), reverse=True
    ):
        if not _has_same_settings_and_data(old, plan):
            continue
        if _has_same_code(with_todays_fingerprints(old, plan.folder.store), plan):
            moved = differences(facts(old), now)
            note = {
                "id": old["id"],
                "in_place_of": plan.id,
                "name": plan.run.label,
                "trained_by": old["harness"],
                "not_trained_by": harness.describe(),
                "differences": list(map(str, moved)),
                "at": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            }
            write_document(plan.folder.store.stand_in(plan.id), note)
            _log.info(
                "%s is taken from %s, which another harness or lock trained.",
                plan.run.label,
                old["id"],
            )
            return True
    return False


def with_stand_in(plan: RunPlan) -> RunPlan:
    """Return a plan that points at the run recorded as its stand-in, unless that was deleted."""
    store = plan.folder.store
    if not (note := read_document(store.stand_in(plan.id), {"id": str})):
        return plan
    folder = store.run(note["id"])
    record = folder.read_record()
    if not record or record["state"] not in FINAL_STATES:
        return plan
    return dataclasses.replace(
        plan, id=note["id"], inputs=record["inputs"], folder=folder, reused_for=plan.id
    )
