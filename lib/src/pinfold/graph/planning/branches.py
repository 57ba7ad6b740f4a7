"""The checkpoints in mid-run that other nodes start from or score."""

from collections.abc import Mapping

from pinfold.nodes.evaluate.spec import Evaluate
from pinfold.nodes.function.spec import Best
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError
from pinfold.spec.node import Node, split_reference
from pinfold.store.checkpoints import CheckpointShelf


def runs_behind(name: str, nodes: Mapping[str, Node]) -> list[str]:
    """Return the names of the runs whose model a node may stand for."""
    node = nodes.get(name)
    if isinstance(node, Best | Evaluate):
        paths = node.candidates if isinstance(node, Best) else [node.references.get("model", "")]
        return [run for path in paths for run in runs_behind(split_reference(path)[0], nodes)]
    return [name] if isinstance(node, Run) else []


def steps_read_by(node: Node, nodes: Mapping[str, Node]) -> dict[str, int]:
    """Return, by the name of each run that a node may read a checkpoint of, which step that is."""
    if isinstance(node, Evaluate):
        setting, step = "model", node.step
    else:
        setting, step = "train.init.run", isinstance(node, Run) and node.get("train.init.step")
    if setting not in node.references or step is None:
        return {}
    return dict.fromkeys(runs_behind(split_reference(node.references[setting])[0], nodes), step)


def needed_steps(nodes: Mapping[str, Node]) -> dict[str, list[int]]:
    """Return, by run, the steps whose checkpoints it must not prune."""
    needed: dict[str, list[int]] = {}
    for node in nodes.values():
        for run, step in steps_read_by(node, nodes).items():
            needed.setdefault(run, []).append(step)
    return needed


def check_will_be_saved(reader: Node, run: Run, step: int, shelf: CheckpointShelf | None) -> None:
    """Refuse a step of an unfinished run that it will never save. `shelf` has what it has saved."""
    saving, last, saved = run.checkpoints, run.train.total_steps, shelf.steps() if shelf else []
    first = run.get("train.init.step") if run.get("train.init.load") == "state" else 0
    periods = [saving.every, saving.export_every if isinstance(reader, Evaluate) else None]
    is_regular = any(period and step % period == 0 for period in periods)
    is_exported = bool(periods[1]) and step % (periods[1] or 1) == 0
    if step in saved or step == last:
        return
    if not (first or 0) <= step <= last:
        problem = f"goes from step {first or 0} to step {last}. Choose a step between them"
    elif not (is_regular or step == first or step in run.milestones):
        setting = "export_every" if isinstance(reader, Evaluate) else "every"
        problem = f"will save no checkpoint then. Set its checkpoints.{setting}={step}"
    elif step < max(saved, default=0) and not is_exported:
        problem = f"has already pruned that checkpoint. Choose from: {', '.join(map(str, saved))}"
    else:
        return
    raise InputError(f"{reader.label} needs step {step} of {run.label}, which {problem}.")
