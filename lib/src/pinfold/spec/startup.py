"""The part of a job that decides how its worker starts, before it does any work."""

import re
from dataclasses import dataclass
from typing import Any

from pinfold.guard.imports import ImportLimits
from pinfold.spec.declarations import recorded_variables
from pinfold.spec.job import NEVER_FORWARDED, FunctionStartup, Job

THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"),
    *("POLARS_MAX_THREADS", "PJRT_NPROC"),
)
"""The environment variables that size the thread pools of numerical libraries."""


@dataclass(frozen=True)
class Startup:
    """A worker's environment variables and imports.

    Jobs with equal startups can be forked from one process, which is told nothing else of them.
    """

    variables: dict[str, str | None]
    """The changes to the environment. None removes a variable."""
    schemes: str
    """The schemes of the job's URLs, as in `hf:// s3://`."""
    uses_wandb: bool
    shares_cores: bool
    """Whether other jobs that use all of the cores may run beside this one."""
    limits: ImportLimits
    modules: list[str]
    """The modules that the worker will import."""
    function: FunctionStartup | None

    @classmethod
    def of(cls, job: Job) -> "Startup":
        placement = job.placement
        variables = dict.fromkeys(job.ignored_variables) | dict(placement.environment or {})
        if placement.platform:
            variables |= dict.fromkeys(NEVER_FORWARDED)
        if placement.platform == "cpu":
            variables["JAX_PLATFORMS"] = "cpu"
        urls = " ".join([job.store, *job.node.locations.values()])
        return cls(
            variables=variables | recorded_variables(type(job.node), job.inputs),
            schemes=" ".join(sorted(set(re.findall(r"\w+://", urls)))),
            uses_wandb=job.node.uses_wandb,
            shares_cores=placement.shares_cores,
            limits=job.limits_of(is_guarded=False),
            modules=job.worker_modules,
            function=job.function_startup,
        )

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Startup":
        """Return the startup that `dataclasses.asdict` has described."""
        if function := values["function"]:
            function = FunctionStartup(**function | {"limits": ImportLimits(**function["limits"])})
        parsed: dict[str, Any] = {"limits": ImportLimits(**values["limits"]), "function": function}
        return cls(**values | parsed)
