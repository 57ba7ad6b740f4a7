"""Slurm, through its own commands. Accounting is used if it is there."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from pinfold.backends import JobState, SchedulerError
from pinfold.backends.bundle import Bundle
from pinfold.backends.scheduled import ScheduledBackend
from pinfold.backends.slurm.profile import Slurm, SlurmCluster
from pinfold.backends.slurm.scripts import batch_script, task_script
from pinfold.spec.errors import describe_error
from pinfold.spec.job import NEVER_FORWARDED
from pinfold.spec.secrets import is_secret_name
from pinfold.store.cache import cache_folder
from pinfold.store.documents import Document
from pinfold.store.location import Location
from pinfold.store.runs import folder_of

_TOOLS = ("sbatch", "squeue", "scancel")
_BATCH, _TASK, _OUTPUT = "batch.sh", "task.sh", "output.log"
_QUEUED = ("PENDING", "CONFIGURING", "REQUEUE", "RESV_DEL_HOLD", "SPECIAL_EXIT", "SUSPENDED")
_RUNNING = ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "STOPPED", "RESIZING")
_MAY_BE_REQUEUED = ("PREEMPTED", "NODE_FAIL")
_MAY_NEVER_START = ": it may never start. Hold the profile's resources and time against `sinfo`."
_OUTPUT_BYTES = 2**18


class SlurmBackend(ScheduledBackend[SlurmCluster]):
    profile = SlurmCluster

    def __init__(self, cluster: SlurmCluster) -> None:
        super().__init__(cluster)
        self._slurm = cluster.slurm or Slurm()

    def problems(self) -> Iterator[str]:
        if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
            yield f"{', '.join(missing)} is not on the PATH. Launch from a Slurm login node."
        container = self._slurm.container
        if container and container.image.startswith("/") and not Path(container.image).exists():
            yield f"slurm.container.image {container.image} does not exist. Build it, or fix that."

    def request(self, bundle: Bundle) -> Document:
        folder = self._folder(bundle)
        # Slurm reads % as a pattern, in the working folder too, unless the path has a backslash.
        output = str(folder / _OUTPUT)
        output = output.replace(*(("\\", "\\\\") if "\\" in output else ("%", "%%")))
        return {
            "command": ["sbatch", "--parsable", f"--output={output}", _BATCH],
            "folder": str(folder),
            "files": {
                _BATCH: batch_script(self._cluster, bundle, folder, _TASK),
                _TASK: task_script(self._cluster, bundle, folder),
            },
        }

    def submit(self, bundle: Bundle) -> Document:
        request = self.request(bundle)
        folder = Location.parse(request["folder"])
        folder.remove()
        scripts = {name: os.fsencode(text) for name, text in request["files"].items()}
        for name, content in (bundle.files | scripts).items():
            (folder / name).write(content)
        cache_folder("").mkdir(parents=True, exist_ok=True)  # A container mounts it.
        answer = _call(*request["command"], cwd=folder.path, env=_environment(bundle))
        if not (number := re.search(r"(?m)^(\d+)(;.*)?$", answer)):
            raise SchedulerError(f"sbatch gave no job id: {answer}")
        return {"id": number[1], "name": bundle.name, "folder": folder.path}

    def poll(self, job: Document) -> JobState:
        # Not by id: ids are used again, and an unknown one is an error that reads like an outage.
        by_name = [f"--name={job['name']}"] if "name" in job else []
        rows = _call(
            "squeue", "--noheader", "--all", "--states=all", *by_name, "--format=%F|%T|%r|%K"
        )
        state, reason = _row(rows, job["id"]) or _accounted(job) or (None, "")
        if state is None:
            return JobState("forgotten", "Slurm no longer knows the job.")
        reason = "" if reason in ("None", "0:0") else reason
        if state.startswith(_QUEUED):
            is_stuck = reason.startswith(("Partition", "BadConstraints", "ReqNodeNotAvail"))
            return JobState("queued", reason + (_MAY_NEVER_START if is_stuck else ""))
        if state in _RUNNING:
            return JobState("running")
        if state in _MAY_BE_REQUEUED and _row(rows, job["id"]):
            # Slurm shows these on the way back to PENDING. If they last, it forgets the job.
            return JobState("queued", f"{state}; a requeue is due")
        detail = f"Slurm says {state}" + (f" ({reason})." if reason else ".")
        if state == "COMPLETED":
            return JobState("succeeded", detail)
        return JobState("cancelled" if state.startswith("CANCELLED") else "failed", detail)

    def output(self, job: Document) -> str:
        file = Location.parse(job["folder"]) / _OUTPUT
        return file.read(-_OUTPUT_BYTES).decode(errors="replace") if file.exists() else ""

    def cancel(self, job: Document) -> None:
        _call("scancel", f"--name={job['name']}", job["id"])

    def _folder(self, bundle: Bundle) -> Path:
        job = bundle.job
        beside_run = folder_of(job).submissions.folder.local
        if beside_run and not self._slurm.folder:
            return beside_run / str(job.placement.submission)
        return Path(self._slurm.folder or cache_folder("jobs"), bundle.name)


def _environment(bundle: Bundle) -> dict[str, str]:
    """Return the environment for sbatch. Slurm hands it to the job, which is how secrets travel."""

    def stays_here(name: str) -> bool:
        if name in (*bundle.job.secrets, "SLURM_CONF", "SLURM_CONF_SERVER"):
            return False
        # SBATCH_* would overrule the script, and SLURM_* describe a job that we may be inside.
        overrules = name.startswith(("SBATCH_", "SLURM_", "SRUN_"))
        return overrules or is_secret_name(name) or name in NEVER_FORWARDED

    return {name: value for name, value in os.environ.items() if not stays_here(name)}


def _accounted(job: Document) -> tuple[str, str] | None:
    """Return a job's state from the accounting database, or else the file of completed jobs.

    A cluster may keep neither.
    """
    for source in ([], ["--completion"]):
        try:
            text = _call("sacct", *source, "-nPX", "-j", job["id"], "--format=JobID,JobName,State")
        except SchedulerError:
            continue
        rows = [row for row in (line.split("|") for line in text.splitlines()) if len(row) > 2]
        matches = [row for row in rows if row[0].partition("_")[0] == job["id"]]
        if states := {row[0]: (row[2], "") for row in matches if row[1] == job.get("name", row[1])}:
            return _overall(states.values())
    return None


def _row(rows: str, job_id: str) -> tuple[str, str] | None:
    """Return a job's state and reason. A requeued job has several rows, and the last counts."""
    cells = [line.split("|") for line in rows.splitlines()]
    tasks = {str(row[3:]): (row[1], row[2]) for row in cells if len(row) > 2 and row[0] == job_id}
    return _overall(tasks.values()) if tasks else None


def _overall(tasks: Iterable[tuple[str, str]]) -> tuple[str, str]:
    """Return an array's state: live while any task is, and completed only if all tasks are."""
    order = (_RUNNING, _QUEUED, _MAY_BE_REQUEUED)
    return min(
        tasks,
        key=lambda task: (*(not task[0].startswith(s) for s in order), task[0] == "COMPLETED"),
    )


def _call(*command: str, cwd: str | None = None, env: dict[str, str] | None = None) -> str:
    # SQUEUE_* and the like would filter or reshape the answer.
    plain = {k: v for k, v in os.environ.items() if not re.match("S(QUEUE|ACCT|CANCEL)_", k)}
    try:
        result = subprocess.run(
            command,
            cwd=cwd,
            env=env or plain,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=120,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SchedulerError(f"Cannot run {command[0]}: {describe_error(error)}.") from error
    if result.returncode:
        raise SchedulerError(" ".join(result.stderr.split()) or f"{command[0]} failed.")
    return result.stdout
