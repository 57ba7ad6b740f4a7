"""Making a worker's process ready, before it imports a framework or opens the store."""

import os
import sys
from pathlib import Path

from pinfold.data import cached
from pinfold.pins import harness
from pinfold.pins.closure import fetch_files
from pinfold.preflight.hardware import GPU_MEMORY_SHARE
from pinfold.spec.cluster import NEVER_FORWARDED
from pinfold.spec.data import has_revision
from pinfold.spec.errors import PinfoldError
from pinfold.spec.job import Job
from pinfold.store.cache import cache_folder
from pinfold.store.documents import digest
from pinfold.store.leases import lease
from pinfold.store.location import Location
from pinfold.store.runs import Store


def enter(job: Job) -> None:
    placement = job.placement
    os.environ.update(placement.environment or {})
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))
    if placement.platform:
        for name in NEVER_FORWARDED:
            os.environ.pop(name, None)
    if placement.platform == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    _read_secrets(job.secrets)
    # Our own Python may be a cache entry, and a framework reads its compiled programs late.
    for entry in (Path(sys.prefix), cache_folder("inductor" if job.run.torch else "xla")):
        lease(entry)
    locations = " ".join([job.store, *job.run.locations.values()])
    keep_libraries_at_home(locations, wandb="wandb" in job.run.execution.trackers)
    if placement.shared_cache:
        cached.share_through(Location.parse(placement.shared_cache))


def check_harness(job: Job) -> None:
    """A job that waited may start in an environment that has been bumped since."""
    stamp, wanted = harness.stamp(), job.header["harness"]
    if stamp and wanted["rev"] and stamp.tree != wanted["tree"]:
        raise PinfoldError(
            f"The job was made by the harness {wanted['rev']}, but {stamp.rev} has been installed "
            "since. Launch it again."
        )


def keep_libraries_at_home(locations: str = "", wandb: bool = False) -> None:
    """Left alone, they ask cloud metadata servers, the hub and error trackers."""
    os.environ["MARIN_PREFIX"] = str(cache_folder("marin"))
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    # Else Levanter cannot be imported on a node with no git.
    os.environ["GIT_PYTHON_REFRESH"] = "quiet"
    if not wandb:
        os.environ["WANDB_MODE"] = "disabled"
    # A cloud machine's own credentials come from its metadata server, so asking for that cloud's
    # storage is asking for the look-up.
    if "s3://" not in locations:
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    if "gs://" not in locations and "gcs://" not in locations:
        os.environ["NO_GCE_CHECK"] = "true"


def with_stored_inputs(job: Job, folder: Path) -> Job:
    """On the store's copies of its tokenizer and data: the launcher's may be far off, or edited."""
    store, closure = Store.open(job.store), job.header["closure"]
    changes: dict[str, object] = {}
    if fetch_files(store, closure["tokenizer"], folder / "tokenizer"):
        changes["data.tokenizer"] = str(folder / "tokenizer")
        is_named_by_content = not has_revision(job.run.data.tokenizer)
        if is_named_by_content and digest(closure["tokenizer"]) != job.inputs["tokenizer"]:
            raise PinfoldError("The tokenizer changed while the run was launched. Launch again.")
    for split, source in job.run.data.sources.items():
        if closure.get(split) and job.action == "train":
            fetch_files(store, closure[split], folder / split)
            changes[f"data.{split}"] = source.replace(
                path=str(folder / split), tokens=source.tokens, pairs=source.pairs, all_files=True
            )
    return job.replace(run=job.run.override(changes))


def add_stored_code(job: Job, folder: Path) -> None:
    """Only the modules in the run's id can be imported, as they were when it was launched."""
    if code := job.header["closure"].get("code"):
        files = fetch_files(Store.open(job.store), code, folder / "code")
        if digest({file.name: file.read_bytes().decode() for file in files}) != job.inputs["code"]:
            raise PinfoldError("The task's code changed while the run was launched. Launch again.")
        sys.path.insert(0, str(folder / "code"))


def _read_secrets(names: tuple[str, ...]) -> None:
    # Iris hands them over as files.
    if folder := os.environ.get("RIGGING_SECRETS_DIR"):
        files = [Path(folder, name) for name in names]
        os.environ.update({file.name: file.read_text() for file in files if file.exists()})
    if missing := [name for name in names if not os.environ.get(name)]:
        raise PinfoldError(f"The secrets {', '.join(missing)} did not reach the worker.")
