"""Making a worker's process ready, before it imports a framework or opens the store."""

import gc
import math
import os
import platform
import sys
from pathlib import Path

from pinfold.data.sources.inputs import program_digest
from pinfold.guard.order import sort_listings
from pinfold.project.pins import harness
from pinfold.spec.declarations import LOCKED_TOOL, declared_values, find_tool
from pinfold.spec.errors import PinfoldError
from pinfold.spec.job import Job
from pinfold.spec.startup import THREAD_VARIABLES, Startup
from pinfold.store.cache import cache_folder
from pinfold.store.leases import lease
from pinfold.store.objects import fetch_files
from pinfold.store.outages import deadline
from pinfold.store.runs import folder_of
from pinfold.store.supplies import supplies_of
from pinfold.worker.lab_files import unpack_lab_files


def enter(job: Job) -> None:
    """Make this process a job's worker. A fork server may have done some of it already."""
    begin(Startup.of(job))
    for name in THREAD_VARIABLES if job.placement.threads else ():
        os.environ.setdefault(name, str(job.placement.threads))
    _read_secrets(job.secrets)
    _check_tools(job)
    lease(Path(sys.prefix))  # Our own Python may be a cache entry.
    check_harness(job)


def begin(startup: Startup) -> None:
    """Set the variables that libraries read as they are imported, and hide what is in no id."""
    for name, value in startup.variables.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    if startup.shares_cores:
        # Else an OpenMP thread spins while it waits for another, which then gets no core.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    sort_listings()
    keep_libraries_at_home(startup.schemes, startup.uses_wandb)
    startup.limits.apply()


def _check_tools(job: Job) -> None:
    for name, expected in declared_values(type(job.node), job.inputs, "tools").items():
        if expected.startswith(LOCKED_TOOL):  # It is installed by hash.
            continue
        if program_digest(path := find_tool(name)) != expected:
            raise PinfoldError(
                f"The program {path} on {platform.node()} is not the one in the id, which the "
                "launcher found on its own PATH. Give both the same build, or launch from here."
            )


def check_harness(job: Job) -> None:
    """Raise if the installed harness is not the job's, as after a bump while the job waited."""
    stamp, wanted = harness.stamp(), job.header["harness"]
    if stamp and wanted["rev"] and stamp.tree != wanted["tree"]:
        raise PinfoldError(
            f"The job was made by the harness {wanted['rev']}, but {stamp.rev} has been installed "
            "since. Launch it again."
        )


def collect_garbage_rarely() -> None:
    """Save a fifth of a framework's import, which makes millions of objects and little garbage."""
    gc.set_threshold(200_000, 20, 20)


def keep_libraries_at_home(locations: str = "", wandb: bool = False) -> None:
    """Keep libraries from contacting cloud metadata servers, the hub and error trackers."""
    os.environ["MARIN_PREFIX"] = str(cache_folder("marin"))
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    # Else Levanter cannot be imported on a node with no git.
    os.environ["GIT_PYTHON_REFRESH"] = "quiet"
    # TensorStore's requests have no timeout, but a request that has stopped moving can be ended.
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", str(math.ceil(deadline())))
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1024")
    if not wandb:
        os.environ["WANDB_MODE"] = "disabled"
    # A cloud machine's own credentials come from its metadata server, so asking for that cloud's
    # storage is asking for the look-up.
    if "s3://" not in locations:
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    if "gs://" not in locations and "gcs://" not in locations:
        os.environ["NO_GCE_CHECK"] = "true"


def add_stored_code(job: Job, folder: Path) -> None:
    """Put the code that is in the id on `sys.path`, as it was at launch, and install its tools."""
    supplies_of(job)
    if code := job.header["closure"].get("code"):
        fetch_files(folder_of(job).store, code, folder)
        unpack_lab_files(job, folder)
        sys.path.insert(0, str(folder))


def _read_secrets(names: tuple[str, ...]) -> None:
    # Iris hands them over as files.
    if folder := os.environ.get("RIGGING_SECRETS_DIR"):
        files = [Path(folder, name) for name in names]
        os.environ.update({file.name: file.read_text() for file in files if file.exists()})
    if missing := [name for name in names if not os.environ.get(name)]:
        raise PinfoldError(f"The secrets {', '.join(missing)} did not reach the worker.")
