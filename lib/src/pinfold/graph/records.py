"""Converting a plan to the header of its record, and a record back to a plan."""

from pinfold.graph.kind import job_kind_of
from pinfold.graph.planning.plans import AnyPlan
from pinfold.nodes.registry import class_of_stored, registered_class
from pinfold.project.pins import harness
from pinfold.store.documents import Document
from pinfold.store.needs import stored_inputs
from pinfold.store.runs import NodeFolder


def record_header(plan: AnyPlan, experiment: str) -> Document:
    """Return what a node's record says before any work."""
    node = plan.node
    header = {
        "id": plan.id,
        "name": node.label,
        "experiment": experiment,
        "node_class": (registered_class(node) or type(node)).__name__,
        **job_kind_of(node).header(plan),
        "spec": node.to_dict(),
        "inputs": plan.inputs,
        "harness": harness.describe(),
        **({"imports": plan.imports.describe()} if plan.imports else {}),
    }
    needs = {setting: stored.describe() for setting, stored in stored_inputs(header).items()}
    return header | {"needs": needs}


def stored_plan(folder: NodeFolder) -> AnyPlan | None:
    """Return a node's plan from its record alone, or None if it has no record."""
    if not (record := folder.read_record()):
        return None
    node = class_of_stored(record).from_dict(record["spec"])
    return job_kind_of(node).from_record(node, folder, record)
