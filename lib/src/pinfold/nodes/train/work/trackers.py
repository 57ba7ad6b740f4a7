"""Copies of a run's metrics for Weights & Biases and TensorBoard, when they are asked for."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pinfold.nodes.train.spec.job import RunJob
from pinfold.store.location import Location

Log = Callable[[Mapping[str, float]], None]


@contextlib.contextmanager
def tracking(job: RunJob, run_folder: Location, resume_step: int) -> Iterator[Log]:
    trackers = {"wandb": _wandb, "tensorboard": _tensorboard}
    with contextlib.ExitStack() as stack:
        logs = []
        for name in dict.fromkeys(job.run.execution.trackers):
            folder = stack.enter_context((run_folder / name).adding())
            logs.append(stack.enter_context(trackers[name](job, folder, resume_step)))

        def log(row: Mapping[str, float]) -> None:
            for log_to_tracker in logs:
                log_to_tracker(row)

        yield log


@contextlib.contextmanager
def _wandb(job: RunJob, folder: Path, resume_step: int) -> Iterator[Log]:
    import wandb

    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT") or job.header["experiment"],
        id=job.id,
        name=job.run.label,
        config=job.run.to_dict(),
        resume="allow",
        dir=folder,
        # Only settings and metrics were asked for: not code, git state, console or machine details.
        settings=wandb.Settings(
            console="off", disable_git=True, save_code=False, x_disable_meta=True, symlink=False
        ),
    )
    with run:
        yield lambda row: run.log(dict(row), step=int(row["step"]))


@contextlib.contextmanager
def _tensorboard(job: RunJob, folder: Path, resume_step: int) -> Iterator[Log]:
    from tensorboardX import SummaryWriter

    # Without `purge_step`, steps that an earlier attempt logged past its checkpoint show twice.
    with SummaryWriter(str(folder), purge_step=resume_step + 1, flush_secs=10) as writer:

        def log(row: Mapping[str, float]) -> None:
            for name in row.keys() - {"step"}:
                writer.add_scalar(name, row[name], int(row["step"]))

        yield log
