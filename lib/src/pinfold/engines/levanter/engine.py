"""Opening the engine on Levanter that suits a run."""

import contextlib
import functools
import logging
import pkgutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from levanter.trainer import Trainer

from pinfold.engines.engine import RankInfo
from pinfold.engines.levanter import config, devices, fa4, optimizer
from pinfold.engines.levanter.base import LevanterEngine
from pinfold.engines.levanter.losses import next_token_loss, with_loss_kernel
from pinfold.engines.levanter.models import Models
from pinfold.engines.levanter.storage import check_region
from pinfold.machine import installed_versions
from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.kernels import attention_kernel, kernel_problem, loss_kernel
from pinfold.spec.errors import InputError


@contextlib.contextmanager
def open_levanter(run: Run, rank_info: RankInfo) -> Iterator[LevanterEngine]:
    devices.set_flags(run.execution)
    platform = devices.start_jax(rank_info)
    check_region(run, rank_info.folder or "")
    if problem := kernel_problem(run, platform):
        raise InputError(problem)
    kernel = attention_kernel(run, platform, installed_versions())
    if kernel == "fa4" and not fa4.is_sound(run):
        kernel = "jax_flash"
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
        trainer_config = config.trainer_config(run, Path(scratch))
        trainer_config.initialize()
        # Levanter opens a log file of its own; the attempt's log already gets every line.
        for handler in logging.getLogger().handlers[:]:
            if isinstance(handler, logging.FileHandler) and scratch in handler.baseFilename:
                logging.getLogger().removeHandler(handler)
                handler.close()
    models = Models(run, config.model_config(run, platform, kernel))
    transformation = optimizer.build(run, models)
    with (
        Trainer(
            trainer_config,
            transformation,
            functools.partial(next_token_loss, run),
            add_default_hooks=False,
        ) as trainer,
        with_loss_kernel(loss_kernel(run, platform)),
        fa4.in_place_of_jax_flash() if kernel == "fa4" else contextlib.nullcontext(),
    ):
        engine: LevanterEngine = pkgutil.resolve_name(run.trainer)(run, trainer, kernel, models)
        engine.programs.share(rank_info.code)
        engine.run_folder = rank_info.folder
        yield engine
