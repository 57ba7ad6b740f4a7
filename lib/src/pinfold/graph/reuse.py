"""`--reuse`: taking a finished run of other code in place of one with its settings and data."""

import dataclasses
import datetime
import logging
from collections.abc import Sequence

from pinfold.graph.plans import Plan
from pinfold.project import harness
from pinfold.project.differences import Difference, differences, facts
from pinfold.store.documents import read_document, write_document
from pinfold.store.records import Record
from pinfold.store.runs import FINAL_STATES

_log = logging.getLogger(__name__)


def only_code(moved: Sequence[Difference]) -> bool:
    return all(one.section in ("packages", "harness") or one.name == "code" for one in moved)


def reuse(plan: Plan, records: Sequence[Record]) -> bool:
    """Notes the latest of these that will do, unless the run has begun on today's code."""
    if plan.provisional or plan.reused_for or plan.folder.status().state != "planned":
        return False
    now = facts({"spec": plan.run.to_dict(), "inputs": plan.inputs})
    ended = [record for record in records if record["state"] in FINAL_STATES and record["attempts"]]
    for old in sorted(ended, key=lambda one: one["attempts"][-1].get("ended", ""), reverse=True):
        if only_code(moved := differences(facts(old), now)):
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
            _log.info("%s is taken from %s, which other code trained.", plan.run.label, old["id"])
            return True
    return False


def with_stand_in(plan: Plan) -> Plan:
    """A note whose run has been deleted counts for nothing."""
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
