"""Converting a plan to the header of its record, and a record back to a plan."""

from typing import cast

from pinfold.graph.kind import job_kind_of
from pinfold.graph.planning.plans import AnyPlan
from pinfold.nodes.registry import class_of_stored, registered_class
from pinfold.project.pins import harness
from pinfold.store.needs import stored_inputs
from pinfold.store.records import Header
from pinfold.store.runs import NodeFolder


def record_header(plan: AnyPlan, experiment: str) -> Header:
    """Return what a node's record says before any work."""
    node = plan.node
    kind_fields = cast(Header, job_kind_of(node).header(plan))
    header: Header = {
        "id": plan.id,
        "name": node.label,
        "experiment": experiment,
        "node_class": (registered_class(node) or type(node)).__name__,
        **kind_fields,
        "spec": node.to_dict(),
        "inputs": plan.inputs,
        "harness": harness.describe(),
    }
    if plan.imports:
        header["imports"] = plan.imports.describe()
    needs = {setting: stored.describe() for setting, stored in stored_inputs(header).items()}
    return header | {"needs": needs}


def stored_plan(folder: NodeFolder) -> AnyPlan | None:
    """Return a node's plan from its record alone, or None if it has no record."""
    if not (record := folder.read_record()):
        return None
    node = class_of_stored(record).from_dict(record["spec"])
    return job_kind_of(node).from_record(node, folder, record)
