"""Checking that a run will save the checkpoints that other nodes start from or score."""

from pinfold.graph.planning.resolver import Resolver
from pinfold.nodes.train.plan.plans import RunPlan
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError
from pinfold.spec.node import Node
from pinfold.store.checkpoints import CheckpointShelf


def check_steps_read(resolver: Resolver, reader: Node, takes_exports: bool = False) -> None:
    """Check, before any training, that each checkpoint that a node reads will be saved."""
    for name, step in resolver.graph.steps_read_by(reader).items():
        plan = resolver.plans.get(name) or resolver.previews.get(name)
        if isinstance(plan, RunPlan) and not resolver.ended_record(name):
            shelf = plan.folder.checkpoints if resolver.reads_store else None
            _check_will_be_saved(reader, plan.run, step, shelf, takes_exports)


def _check_will_be_saved(
    reader: Node, run: Run, step: int, shelf: CheckpointShelf | None, takes_exports: bool
) -> None:
    """Refuse a step of an unfinished run that it will never save. `shelf` has what it has saved."""
    saving, last, saved = run.checkpoints, run.train.total_steps, shelf.steps() if shelf else []
    first = run.get("train.init.step") if run.get("train.init.load") == "state" else 0
    periods = [saving.every, saving.export_every if takes_exports else None]
    is_regular = any(period and step % period == 0 for period in periods)
    is_exported = bool(periods[1]) and step % (periods[1] or 1) == 0
    if step in saved or step == last:
        return
    if not (first or 0) <= step <= last:
        problem = f"goes from step {first or 0} to step {last}. Choose a step between them"
    elif not (is_regular or step == first or step in run.milestones):
        setting = "export_every" if takes_exports else "every"
        problem = f"will save no checkpoint then. Set its checkpoints.{setting}={step}"
    elif step < max(saved, default=0) and not is_exported:
        problem = f"has already pruned that checkpoint. Choose from: {', '.join(map(str, saved))}"
    else:
        return
    raise InputError(f"{reader.label} needs step {step} of {run.label}, which {problem}.")
