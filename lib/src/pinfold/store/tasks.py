"""How far the tasks of a job that makes shards have come. Each writes a small file of its own."""

import contextlib
from dataclasses import dataclass
from typing import TypedDict

from pinfold.spec.job import Job
from pinfold.store.documents import UnreadableError, read_as, write_document
from pinfold.store.location import Location
from pinfold.store.runs import folder_of

_CLOSER = "closer"


class Report(TypedDict):
    shards: int
    shards_done: int
    share: float
    seconds: float
    """The time for which the task has been at work."""
    is_done: bool


@dataclass(frozen=True)
class TaskBoard:
    folder: Location

    @classmethod
    def of(cls, job: Job, submission: int | None = None) -> "TaskBoard":
        return cls(folder_of(job).tasks(submission or job.placement.submission or 0))

    def post(self, task: int, report: Report) -> None:
        write_document(self.folder / f"{task}.json", report)

    def reports(self) -> list[Report]:
        reports = []
        for name in self.folder.names():
            if name.endswith(".json"):
                with contextlib.suppress(UnreadableError):
                    reports.append(read_as(Report, self.folder / name))
        return list(filter(None, reports))

    def close(self, task: int) -> bool:
        """Return whether this task is to write the record: the first to fail or the last to end."""
        file, content = self.folder / _CLOSER, str(task).encode()
        return file.create(content) or file.read() == content

    def is_closed_to(self, task: int) -> bool:
        file = self.folder / _CLOSER
        return file.exists() and file.read() != str(task).encode()
