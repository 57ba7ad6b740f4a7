"""Opening the engine on Levanter that suits a run."""

import contextlib
import functools
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from levanter.trainer import Trainer

from pinfold.spec.run import Run
from pinfold.train.engine import Seat
from pinfold.train.levanter import config, devices, optimizer
from pinfold.train.levanter.base import LevanterEngine
from pinfold.train.levanter.dpo import DpoEngine
from pinfold.train.levanter.language import LanguageEngine, language_loss


@contextlib.contextmanager
def open_levanter(run: Run, seat: Seat) -> Iterator[LevanterEngine]:
    platform = devices.start_jax(seat)
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
        trainer_config = config.trainer_config(run, Path(scratch))
        trainer_config.initialize()
        # Levanter opens a log file of its own; the attempt's log already gets every line.
        for handler in logging.getLogger().handlers[:]:
            if isinstance(handler, logging.FileHandler) and scratch in handler.baseFilename:
                logging.getLogger().removeHandler(handler)
                handler.close()
    loss = functools.partial(language_loss, run.train.z_loss)
    with Trainer(trainer_config, optimizer.build(run), loss, add_default_hooks=False) as trainer:
        yield (
            DpoEngine(run, run.dpo, trainer, platform)
            if run.dpo
            else LanguageEngine(run, trainer, platform)
        )
