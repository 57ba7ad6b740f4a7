"""pinfold's public names. This list is the compatibility promise; all else may change."""

import pkgutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from pinfold.nodes.evaluate.spec import Answers, Benchmark, Choices, Evaluate, Samples
from pinfold.nodes.function.spec import Artifact
from pinfold.nodes.map.spec import Decontaminate, Deduplicate, Map, Sample
from pinfold.nodes.published.spec import published
from pinfold.nodes.registry import NODE_CLASSES
from pinfold.nodes.select.spec import best
from pinfold.nodes.tokenizer.spec import TrainTokenizer
from pinfold.nodes.train.spec import rules
from pinfold.nodes.train.spec.data import Data
from pinfold.nodes.train.spec.execution import Checkpoints, Execution, Mesh, Profiler
from pinfold.nodes.train.spec.functions import Jax, Loss, Transform
from pinfold.nodes.train.spec.ladder import Size, ladder, wsds_rule
from pinfold.nodes.train.spec.optimizer import AdamW, Divergence, Group, Muon, Optimizer
from pinfold.nodes.train.spec.run import Run, sweep
from pinfold.nodes.train.spec.schedule import Schedule
from pinfold.nodes.train.spec.task import Task, Torch
from pinfold.nodes.train.spec.training import Init, Training
from pinfold.objectives.distill.spec import Distill
from pinfold.objectives.preference.spec import Dpo, PairLoss
from pinfold.objectives.rl.spec import Reward, Rl, RlLoss, Rollout
from pinfold.objectives.sft.spec import Sft
from pinfold.objectives.spec import Objective
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.spec.lora import Lora
from pinfold.spec.model import RopeScaling, Transformer
from pinfold.spec.node import Node, Reference, Scale
from pinfold.spec.paths import missing
from pinfold.spec.resources import Resources
from pinfold.spec.sources import Source

if TYPE_CHECKING:
    from pinfold.nodes.compare.spec import compare
    from pinfold.nodes.loop.spec import Loop
    from pinfold.nodes.search.axes import Geometric, Linear
    from pinfold.nodes.search.spec import search
    from pinfold.spec.growing import Finished
    from pinfold.workspace.selection import Selection
    from pinfold.workspace.workspace import Workspace

__all__ = [
    "AdamW",
    "Answers",
    "Artifact",
    "Benchmark",
    "Checkpoints",
    "Choices",
    "Data",
    "Decontaminate",
    "Deduplicate",
    "Distill",
    "Divergence",
    "Dpo",
    "Evaluate",
    "Execution",
    "Finished",
    "Geometric",
    "Group",
    "Init",
    "InputError",
    "Jax",
    "Linear",
    "Loop",
    "Lora",
    "Loss",
    "Map",
    "Mesh",
    "Muon",
    "Node",
    "Objective",
    "Optimizer",
    "PairLoss",
    "PinfoldError",
    "Profiler",
    "Resources",
    "Reward",
    "Rl",
    "RlLoss",
    "Rollout",
    "RopeScaling",
    "Run",
    "Sample",
    "Samples",
    "Scale",
    "Schedule",
    "Selection",
    "Sft",
    "Size",
    "Source",
    "Task",
    "Torch",
    "TrainTokenizer",
    "Training",
    "Transform",
    "Transformer",
    "Workspace",
    "best",
    "compare",
    "ladder",
    "launch",
    "load_rollouts",
    "load_runs",
    "missing",
    "pretrained",
    "published",
    "rules",
    "search",
    "sweep",
    "wsds_rule",
]


_ON_DEMAND = {
    "Finished": "pinfold.spec.growing:Finished",
    "Geometric": "pinfold.nodes.search.axes:Geometric",
    "Linear": "pinfold.nodes.search.axes:Linear",
    "Selection": "pinfold.workspace.selection:Selection",
    "Workspace": "pinfold.workspace.workspace:Workspace",
    "compare": "pinfold.nodes.compare.spec:compare",
    "search": "pinfold.nodes.search.spec:search",
}
"""Names that must not enter the id of every node whose code imports pinfold."""


def __getattr__(name: str) -> Any:
    if not (component := _ON_DEMAND.get(name) or NODE_CLASSES.get(name)):
        raise AttributeError(f"module 'pinfold' has no attribute {name!r}")
    return pkgutil.resolve_name(component)


def pretrained(path: str | Node) -> Transformer:
    """Return the shape and weights of a Hugging Face model.

    The model may be a folder, a node or `hf://OWNER/MODEL@COMMIT`.
    """
    if isinstance(path, Node | Reference):
        from pinfold.nodes.train.plan.pretrained import pretrained_from

        return pretrained_from(path)
    from pinfold.models.pretrained import Pretrained

    return Pretrained(path).model


def load_runs(store: str | Path) -> Any:
    """Return a pandas data frame of each run's state, settings and latest metrics."""
    from pinfold.analysis.overview import data_frame, read_store

    return data_frame(read_store(str(store)))


def load_rollouts(run: str | Path) -> Any:
    """Return a pandas data frame of the samples that the run in this folder was trained on."""
    from pinfold.analysis.rollouts import rollout_frame

    return rollout_frame(str(run))


def launch(runs: Callable[..., Iterable[Node] | Node]) -> NoReturn:
    """Run the command line of the `launch.py` that calls this, and exit.

    `runs` takes the scale and returns the nodes that are wanted. Each further parameter, with a
    type and a default, becomes an option, and its docstring opens `--help`.
    """
    from pinfold.project.bytecode import keep_bytecode

    keep_bytecode()
    from pinfold.cli.launcher import main

    sys.exit(main(runs, Path(sys._getframe(1).f_globals["__file__"]).resolve().parent))
