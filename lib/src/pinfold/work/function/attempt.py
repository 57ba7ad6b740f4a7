"""An artifact as a worker's work: fetch its inputs, call its function, and publish its output."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

from pinfold.spec.errors import PinfoldError
from pinfold.spec.job import ArtifactJob
from pinfold.store.documents import Document
from pinfold.store.location import Location
from pinfold.store.outputs import is_built, is_litter, listed_output, sha256_of
from pinfold.store.runs import PARTIAL_OUTPUT, folder_of
from pinfold.work.given import Given
from pinfold.worker.leader import Attempt, Ending
from pinfold.worker.ranks import Ranks
from pinfold.worker.stopping import Stop

_SEARCHED_BYTES = 2**20
_SIGNAL_SECONDS = 2.0
"""A scheduler signals all of a job's processes, and the function's may be the first to go."""


class Building:
    def __init__(self, job: ArtifactJob, scratch: Path) -> None:
        self._job = job
        self._scratch = scratch
        self._folder = folder_of(job)

    def has_finished(self, attempt: Attempt) -> bool:
        return is_built(self._folder, attempt.writer.record)

    def carry_out(self, attempt: Attempt) -> Ending:
        # Its inputs may lie elsewhere than at the first attempt, and its store may have moved.
        attempt.writer.update(**self._job.header, files={}, files_sha256=None, final={})
        attempt.writer.note(phase="building")
        given, out = Given(self._job, self._scratch), self._partial_folder()
        try:
            metrics = self._call(out, given, attempt.stop)
            if metrics is None:
                if attempt.stop.cause == "time limit":
                    raise PinfoldError(
                        "The function ran into the job's time limit, and has no checkpoint to go "
                        "on from. Raise the limit in the profile, or split the work."
                    )
                return Ending("stopped")
            given.check()
            warning = self._check_output(out)
            attempt.writer.claim.confirm()
            listed = self._publish(out)
        except PinfoldError as error:  # The log has the user's traceback, and ours would bury it.
            return Ending("failed", given.in_users_terms(str(error)))
        finally:
            shutil.rmtree(out, ignore_errors=True)
        return Ending("done", warning, {"final": metrics, **listed})

    def follow(self, ranks: Ranks) -> None:
        raise PinfoldError("A function runs in one process, and its job has several.")

    def _check_output(self, out: Path) -> str | None:
        """Returns a warning."""
        if (strays := os.listdir(self._scratch / "empty")) and not os.listdir(out):
            raise PinfoldError(
                f"The function wrote {min(strays)} into its working folder, which is thrown away, "
                "and nothing into the folder that it was given. Write there."
            )
        small = (f for f in out.rglob("*") if f.is_file() and f.stat().st_size < _SEARCHED_BYTES)
        for file in (file for file in small if out.name.encode() in file.read_bytes()):
            return (
                f"{file.relative_to(out)} holds the path that the output had while it was written, "
                "which is gone. Write paths relative to the output."
            )
        return None

    def _partial_folder(self) -> Path:
        """With a name of its own: the function of a worker that was killed may still be dying."""
        home = self._folder.location.local or self._scratch
        for left in home.glob(f"{PARTIAL_OUTPUT}*"):
            shutil.rmtree(left, ignore_errors=True)
        (folder := home / f"{PARTIAL_OUTPUT}{uuid.uuid4().hex[:8]}").mkdir()
        return folder

    def _call(self, out: Path, given: Given, stop: Stop) -> Document | None:
        """Returns its metrics, or None if it was stopped. It gets an empty working folder."""
        order, answer = self._scratch / "order.json", self._scratch / "answer.json"
        paths = {"out": out, "code": self._scratch / "code", "answer": answer}
        job = self._job.replace(artifact=given.artifact)
        told = {"job": job.to_dict(), "inputs": given.inputs, **paths}
        order.write_text(json.dumps(told, default=str))
        (self._scratch / "empty").mkdir()
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", __package__, str(order)],
            cwd=self._scratch / "empty",
            # The order of a set then stays the same, and with it the bytes that are written.
            env=os.environ | {"PYTHONHASHSEED": "0", "PWD": str(self._scratch / "empty")},
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        with process:
            while process.poll() is None and not stop.wait(0.02):
                pass
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        if answer.exists():
            said = json.loads(answer.read_bytes())
            if "error" in said:
                raise PinfoldError(said["error"])
            return dict(said["metrics"])
        if stop.wait(_SIGNAL_SECONDS if process.returncode < 0 else 0):
            return None
        raise PinfoldError(_how_it_died(process.returncode))

    def _publish(self, out: Path) -> Document:
        _replace_links(out)
        made, target = Location.parse(out), self._folder.output
        hashes = {n: sha256_of(made / n) for n in made.paths() if not is_litter(n)}
        with target.building() as folder:
            for entry in out.iterdir():
                shutil.move(entry, folder / entry.name)
        return listed_output(self._folder, hashes)


def _replace_links(folder: Path) -> None:
    """What they point at may be gone by the time that the output is read."""
    for link in sorted(path for path in folder.rglob("*") if path.is_symlink()):
        target = link.resolve()
        if not target.exists() or link.parent.resolve().is_relative_to(target):
            raise PinfoldError(
                f"The function left {link.relative_to(folder)} as a link to nothing, or to a "
                "folder above it. Write the files themselves."
            )
        link.unlink()
        shutil.copytree(target, link) if target.is_dir() else shutil.copyfile(target, link)


def _how_it_died(code: int) -> str:
    if code == -signal.SIGKILL:
        return "The function was killed (SIGKILL). If memory ran out, raise resources.memory_gib."
    if code < 0:
        return f"The function died of {signal.Signals(-code).name}."
    return f"The function ended its process, with exit code {code}, and did not return."
