"""The job that trains a run, or exports one of its checkpoints."""

from typing import Literal

from pinfold.nodes.train.spec.run import Run
from pinfold.spec.field_types import Count, Index
from pinfold.spec.job import Job

TRAINING = "pinfold.nodes.train.work.attempt:Training"
_TORCH_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "MKL_DOMAIN_NUM_THREADS", "MKL_DYNAMIC")
"""The environment variables from which torch takes its threads as it is imported."""


class RunJob(Job):
    action: Literal["train", "export"] = "train"
    run: Run
    """The resolved run, with its steps counted, its defaults spelled out and its paths absolute."""
    engine: str | None = None
    """The `MODULE:NAME` of the function that opens the engine. Default: the entry in `ENGINES`."""
    step: Index | None = None
    """The checkpoint to train on from, or to export. Default: the latest."""
    shorter_runs: tuple[str, ...] = ()
    """The ids of runs that are the start of this one, the longest first."""
    needed_steps: tuple[Index, ...] = ()
    """The steps whose checkpoints other nodes will read, and that are therefore never pruned."""
    stop_at: Count | None = None
    transformers_check: bool = False

    @property
    def node(self) -> Run:
        return self.run

    @property
    def rewinds(self) -> bool:
        return self.step is not None

    @property
    def work(self) -> str:
        return TRAINING

    @property
    def ignored_variables(self) -> tuple[str, ...]:
        has_all_cores = self.placement.platform != "gpu" and self.placement.processes == 1
        return _TORCH_THREADS if self.run.engine_name == "torch" and has_all_cores else ()

    @property
    def worker_modules(self) -> list[str]:
        return [*super().worker_modules, *self.framework_modules]

    @property
    def steps(self) -> int:
        return 0 if self.is_follow_up else self.run.train.total_steps

    @property
    def is_timed(self) -> bool:
        return bool(self.run.benchmark)

    @property
    def is_follow_up(self) -> bool:
        return self.action == "export"

    @property
    def has_follow_up(self) -> bool:
        return self.action == "train" and self.run.is_exported_on_cpu
