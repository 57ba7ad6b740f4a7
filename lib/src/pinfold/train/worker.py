"""One job from start to end: claim the run, keep its log, do the work, and say how it went."""

import contextlib
import errno
import os
import platform
import signal
import socket
import threading

from pinfold.spec.errors import PinfoldError, describe_error
from pinfold.spec.job import BUSY_EXIT_CODE, Job
from pinfold.spec.secrets import redact, secret_values
from pinfold.store.attempts import RecordWriter, new_record
from pinfold.store.cache import cache_folder
from pinfold.store.claims import Claim
from pinfold.store.documents import Document
from pinfold.store.location import Location
from pinfold.store.runs import FINAL_STATES, RunFolder, Store
from pinfold.train.background import REMOTE_POLL_SECONDS, repeat
from pinfold.train.exporting import export_checkpoint
from pinfold.train.log import logging_to
from pinfold.train.supervisor import Supervisor

_RECORDED_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "JAX_", "NCCL_")


def work(job: Job) -> int:
    """Returns the exit code. On failure, the last line of standard error says why."""
    with os.fdopen(os.dup(2), "w") as to_launcher:
        try:
            return _work_if_free(job)
        except Exception as error:
            with contextlib.suppress(OSError):
                print(explain(error, job).replace("\n", " "), file=to_launcher, flush=True)
            return 1


def explain(error: BaseException, job: Job) -> str:
    secrets = secret_values(job.secrets)
    if isinstance(error, PinfoldError):
        return redact(str(error), secrets)
    text = redact(describe_error(error), secrets)
    if any(os.strerror(code) in f"{text} {error}" for code in (errno.ENOSPC, errno.EDQUOT)):
        return "The disk is full. Free some space and launch again: the run will resume."
    return text


def _work_if_free(job: Job) -> int:
    store = Store.open(job.store)
    folder = store.run(job.id)
    _keep_libraries_at_home(job)
    claim = Claim.acquire(folder.claims)
    if claim is None:
        return BUSY_EXIT_CODE
    claim.keep_alive(on_lost=lambda: os._exit(BUSY_EXIT_CODE))
    try:
        writer = RecordWriter(folder, claim, folder.read_record() or new_record(job.header))
        if job.action == "export":
            with logging_to(folder.logs / "export.log", job.secrets):
                export_checkpoint(job, writer)
        elif job.step is not None or writer.record["state"] not in FINAL_STATES:
            _attempt(job, writer, _stop_signal(store.stop_request(job.id)))
    finally:
        claim.release()
    return 0


def _attempt(job: Job, writer: RecordWriter, stop: threading.Event) -> None:
    folder: RunFolder = writer.folder
    writer.begin_attempt(_placement(job))
    try:
        with logging_to(folder.log(writer.attempt["number"]), job.secrets):
            state, message, fields = Supervisor(job, writer, stop).train()
    except Exception as error:
        with contextlib.suppress(Exception):
            writer.end_attempt("failed", explain(error, job), final=folder.latest(writer.record))
        raise
    writer.end_attempt(state, message, **fields)


def _placement(job: Job) -> Document:
    return {
        "cluster": job.cluster,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "python": platform.python_version(),
        "execution": job.run.execution.to_dict(),
        "checkpoints": job.run.checkpoints.to_dict(),
        "environment": {
            name: redact(value, secret_values(job.secrets))
            for name, value in os.environ.items()
            if name.startswith(_RECORDED_VARIABLES)
        },
        "secrets": list(job.secrets),
    }


def _keep_libraries_at_home(job: Job) -> None:
    """Left alone, they ask cloud metadata servers, the hub and error trackers."""
    os.environ["MARIN_PREFIX"] = str(cache_folder("marin"))
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    if "wandb" not in job.run.execution.trackers:
        os.environ["WANDB_MODE"] = "disabled"
    # A cloud machine's own credentials come from its metadata server, so asking for that cloud's
    # storage is asking for the look-up.
    locations = f"{job.store} {job.run.data} {job.run.train.init}"
    if "s3://" not in locations:
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    if "gs://" not in locations and "gcs://" not in locations:
        os.environ["NO_GCE_CHECK"] = "true"


def _stop_signal(request: Location) -> threading.Event:
    """Set by SIGTERM, or when `launch.py stop` leaves a request in the store."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    repeat(
        lambda: stop.set() if request.exists() else None,
        0.5 if request.local else REMOTE_POLL_SECONDS,
    )
    return stop
