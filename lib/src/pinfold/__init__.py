"""pinfold's public names. This list is the compatibility promise; all else may change."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

from pinfold.pins.bytecode import keep_bytecode
from pinfold.spec import rules
from pinfold.spec.data import Data, Source, missing
from pinfold.spec.dpo import Dpo, Lora
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.spec.execution import Checkpoints, Execution, Mesh, Profiler
from pinfold.spec.ladder import Size, ladder, wsds_rule
from pinfold.spec.model import RopeScaling, Transformer
from pinfold.spec.optimizer import AdamW, Divergence
from pinfold.spec.run import Run, Scale, sweep
from pinfold.spec.schedule import Schedule
from pinfold.spec.task import Task, Torch
from pinfold.spec.training import Init, Training

__all__ = [
    "AdamW",
    "Checkpoints",
    "Data",
    "Divergence",
    "Dpo",
    "Execution",
    "Init",
    "InputError",
    "Lora",
    "Mesh",
    "PinfoldError",
    "Profiler",
    "RopeScaling",
    "Run",
    "Scale",
    "Schedule",
    "Size",
    "Source",
    "Task",
    "Torch",
    "Training",
    "Transformer",
    "ladder",
    "launch",
    "load_runs",
    "missing",
    "pretrained",
    "rules",
    "sweep",
    "wsds_rule",
]


def pretrained(path: str) -> Transformer:
    """The shape and weights of a Hugging Face model: a folder, or `hf://OWNER/MODEL@COMMIT`."""
    from pinfold.data.pretrained import Pretrained

    return Pretrained(path).model


def load_runs(store: str | Path) -> Any:
    """A pandas data frame with a row for each run: its state, settings and latest metrics."""
    from pinfold.report.overview import data_frame, read_store

    return data_frame(read_store(str(store)))


def launch(runs: Callable[..., Iterable[Run] | Run]) -> NoReturn:
    """Run the command line of the `launch.py` that calls this, and exit.

    `runs` takes the scale and returns the experiment's runs. Each further parameter, with a type
    and a default, becomes an option, and its docstring opens `--help`.
    """
    keep_bytecode()
    from pinfold.cli.launcher import main

    sys.exit(main(runs, Path(sys._getframe(1).f_globals["__file__"]).resolve().parent))
