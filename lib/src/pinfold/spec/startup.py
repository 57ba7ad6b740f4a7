"""The part of a job that decides how its worker starts, before it does any work."""

import re
from dataclasses import dataclass

from pinfold.spec.components import WORK, is_built_in, module_of
from pinfold.spec.declarations import recorded_variables
from pinfold.spec.job import NEVER_FORWARDED, ArtifactJob, Job, RunJob

THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"),
    *("POLARS_MAX_THREADS", "PJRT_NPROC"),
)
"""The environment variables that size the thread pools of numerical libraries."""


@dataclass(frozen=True)
class FunctionStartup:
    """How the process of an artifact's function starts."""

    is_guarded: bool
    variables: list[str]
    """The names of the declared environment variables."""
    network: bool
    modules: list[str]
    """The harness's modules that the process will import."""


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
    harness_modules: list[str] | None
    """None for the export of a run that is known only from its record. Nothing is hidden then."""
    hidden_packages: list[str]
    modules: list[str]
    """The modules that the worker will import."""
    function: FunctionStartup | None

    @classmethod
    def of(cls, job: Job) -> "Startup":
        placement = job.placement
        variables = dict(placement.environment or {})
        if placement.platform:
            variables |= dict.fromkeys(NEVER_FORWARDED)
        if placement.platform == "cpu":
            variables["JAX_PLATFORMS"] = "cpu"
        urls = " ".join([job.store, *job.node.locations.values()])
        is_run, imports = isinstance(job, RunJob), job.header.get("imports")
        return cls(
            variables=variables | recorded_variables(job.inputs),
            schemes=" ".join(sorted(set(re.findall(r"\w+://", urls)))),
            uses_wandb=isinstance(job, RunJob) and "wandb" in job.run.execution.trackers,
            shares_cores=placement.shares_cores,
            harness_modules=imports and list(imports["harness"]),
            hidden_packages=list(job.hidden_packages),
            modules=[module_of(WORK[job.action]), *(job.framework_modules if is_run else ())],
            function=_function_startup(job) if isinstance(job, ArtifactJob) else None,
        )


def _function_startup(job: ArtifactJob) -> FunctionStartup | None:
    if job.action != "build":  # A pool of processes does the work.
        return None
    artifact = job.artifact
    own = [module_of(artifact.function)] if is_built_in(artifact.function) else []
    return FunctionStartup(
        is_guarded=artifact.is_guarded,
        variables=sorted(artifact.env or ()),
        network=bool(artifact.network),
        modules=[*own, *job.framework_modules] if not artifact.is_guarded else [],
    )
