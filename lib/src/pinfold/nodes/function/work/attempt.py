"""Building an artifact: fetch its inputs, call its function, and publish its output."""

import contextlib
import os
import shutil
import sys
import uuid
from pathlib import Path
from typing import cast

from pinfold.guard import system
from pinfold.guard.policy import Policy
from pinfold.guard.reports import GuardReport, denial_notice
from pinfold.nodes.function.spec import ArtifactJob
from pinfold.nodes.function.work.given import Given, readable_for
from pinfold.nodes.function.work.process import (
    FunctionDiedError,
    FunctionError,
    FunctionProcess,
    StoppedError,
    guard_policy,
    start_server,
)
from pinfold.processes.starting import ForkServer
from pinfold.runner.calling import call_artifact
from pinfold.runner.links import replace_links
from pinfold.spec.errors import PinfoldError
from pinfold.spec.job import FunctionStartup
from pinfold.spec.secrets import refuse_secrets, secret_values, without_words
from pinfold.store.location import Location
from pinfold.store.outputs import is_built, is_litter, listed_output, sha256_of
from pinfold.store.records import FinalFields, Outputs, Record, Row
from pinfold.store.runs import PARTIAL_OUTPUT, folder_of
from pinfold.worker.leader import Ending, WorkContext
from pinfold.worker.ranks import Ranks
from pinfold.worker.stopping import Stop

_SEARCHED_BYTES = 2**20
_SIGNAL_SECONDS = 2.0
"""How long to wait for the worker's own stop signal after the function has died of a signal.

A scheduler signals all of a job's processes, and the function's may be the first to go.
"""


_server: ForkServer | None = None
"""The fork server that starts the function's process, if this worker was itself forked."""


def warm_up(function: FunctionStartup) -> None:
    """Start the fork server for functions. The workers' own fork server calls this."""
    global _server
    system.look_around()
    _server = start_server(function, call_artifact)


class Building:
    """The work of an artifact's job."""

    def __init__(self, job: ArtifactJob, scratch: Path) -> None:
        self._job = job
        self._scratch = scratch
        self._folder = folder_of(job)
        self._working = scratch / "g" / "cwd"

    def has_finished(self, attempt: WorkContext) -> bool:
        return is_built(self._folder, attempt.writer.record)

    def carry_out(self, attempt: WorkContext) -> Ending:
        # Its inputs may lie elsewhere than at the first attempt, and its store may have moved.
        unmade: FinalFields = {"files": {}, "files_sha256": None, "final": {}, "guard": None}
        attempt.writer.record.update(cast(Record, {**self._job.header, **unmade}))
        attempt.writer.note(phase="building")
        given, out = Given(self._job, self._scratch), self._partial_folder()
        try:
            policy = self._policy(given, out)
            metrics, guard = self._call(self._job, out, given, policy, attempt.stop)
            given.check()
            replace_links(out, policy)
            self._check_output(out)
            attempt.writer.claim.confirm()
            listed = self._publish(out)
        except StoppedError:
            if attempt.stop.cause != "time limit" or self._job.artifact.resumes:
                return Ending("stopped")
            return Ending(
                "failed",
                "The function ran into the job's time limit, and has no checkpoint to go on from. "
                "Raise the limit in the profile, or split the work.",
            )
        except PinfoldError as error:  # Our own traceback would bury the user's.
            print(error.trace if isinstance(error, FunctionError) else "", end="", file=sys.stderr)
            return Ending("failed", given.in_users_terms(str(error)))
        finally:
            shutil.rmtree(out, ignore_errors=True)
        return Ending("done", denial_notice(guard), {"final": metrics, "guard": guard, **listed})

    def follow(self, ranks: Ranks) -> None:
        raise PinfoldError("A function runs in one process, and its job has several.")

    def _check_output(self, out: Path) -> None:
        if (strays := os.listdir(self._working)) and not os.listdir(out):
            raise PinfoldError(
                f"The function wrote {min(strays)} into its working folder, which is thrown away, "
                "and nothing into the folder that it was given. Write there."
            )
        secrets = without_words(secret_values(self._job.secrets))
        for file in sorted(out.rglob("*")):
            if file.is_file() and file.stat().st_size < _SEARCHED_BYTES:
                refuse_secrets(content := file.read_bytes(), file.relative_to(out), secrets)
                if out.name.encode() in content:
                    raise PinfoldError(
                        f"{file.relative_to(out)} holds the path that the output has while it is "
                        "written, which differs at every build, and is then gone. Write paths "
                        "relative to the output."
                    )

    def _partial_folder(self) -> Path:
        """Create the folder that the function writes into, and remove those of earlier attempts.

        Its name is unique, because the function of a worker that was killed may still be running.
        """
        parent = self._folder.location.local or self._scratch
        for leftover in parent.glob(f"{PARTIAL_OUTPUT}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        (folder := parent / f"{PARTIAL_OUTPUT}{uuid.uuid4().hex[:8]}").mkdir()
        return folder

    def _policy(self, given: Given, out: Path) -> Policy | None:
        if not given.artifact.is_guarded:
            self._working.mkdir(parents=True)
            return None
        code, readable = self._scratch / "code", readable_for(given.artifact.inputs)
        return guard_policy(self._job, given.artifact, code, self._working.parent, readable, out)

    def _call(
        self, job: ArtifactJob, out: Path, given: Given, policy: Policy | None, stop: Stop
    ) -> tuple[Row, GuardReport | None]:
        """Return the function's metrics, and the guard's report."""
        call = given.artifact.call
        if given.artifact != job.artifact:
            job = job.replace(artifact=given.artifact)
        code = self._scratch / "code"
        process = FunctionProcess(call_artifact, job, call, code, policy, self._working, _server)
        with contextlib.closing(process):
            process.send(out)
            try:
                metrics, guard = process.receive(stop)[1]
            except FunctionDiedError as error:
                if stop.wait(_SIGNAL_SECONDS if error.code < 0 else 0):
                    raise StoppedError from None
                raise
            process.wait(stop)
        return metrics, guard

    def _publish(self, out: Path) -> Outputs:
        made, target = Location.parse(out), self._folder.output
        hashes = {n: sha256_of(made / n) for n in made.paths() if not is_litter(n)}
        with target.building() as folder:
            for entry in out.iterdir():
                shutil.move(entry, folder / entry.name)
        return listed_output(self._folder, hashes)
