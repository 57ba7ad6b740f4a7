"""The jobs that were handed to a scheduler for a run, so that any shell can find them again."""

import os
import re
from dataclasses import dataclass

from pinfold.store.documents import read_as, write_document
from pinfold.store.location import Location
from pinfold.store.records import SubmissionRecord

_NAME = re.compile(r"([0-9]+)(\.launcher)?\.json")
_INSIDE_A_LAUNCHERS_JOB = "PINFOLD_OWN_LAUNCHER"


@dataclass(frozen=True)
class Submissions:
    folder: Location

    @property
    def claims(self) -> Location:
        """The claim that a launcher holds from checking for a live job until it records its own."""
        return self.folder / "claims"

    def count(self) -> int:
        return max(self._last_numbers().values(), default=0)

    def latest(self) -> SubmissionRecord | None:
        numbers = self._last_numbers().items()
        submissions = filter(
            None, (self.read(number, own_launcher) for own_launcher, number in numbers)
        )
        return max(submissions, key=lambda submission: submission.get("submitted", 0), default=None)

    def read(self, number: int, own_launcher: bool = False) -> SubmissionRecord | None:
        return read_as(SubmissionRecord, self._file(number, own_launcher))

    def write(self, submission: SubmissionRecord) -> None:
        own_launcher = bool(submission.get("own_launcher"))
        write_document(self._file(submission["number"], own_launcher), submission)

    def job_file(self, number: int) -> Location:
        """Return where the job of a node in an array waits for its task."""
        return self.folder / f"{number}.job.json"

    def _file(self, number: int, own_launcher: bool) -> Location:
        return self.folder / f"{number}{'.launcher' if own_launcher else ''}.json"

    def _last_numbers(self) -> dict[bool, int]:
        """Return the last numbers, keyed by whether the job runs the experiment's own launcher.

        The jobs of `pinfold run` do. Such a launcher must not see its own job, or it would wait for
        itself. An older harness overlooks the file because of its name, and this harness is told by
        an environment variable that it is inside such a job.
        """
        last: dict[bool, int] = {}
        for match in filter(None, map(_NAME.fullmatch, self.folder.names())):
            if not (match[2] and _INSIDE_A_LAUNCHERS_JOB in os.environ):
                last[bool(match[2])] = max(int(match[1]), last.get(bool(match[2]), 0))
        return last
