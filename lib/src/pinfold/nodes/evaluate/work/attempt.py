"""The work of an evaluation, whose rows several workers may share."""

import logging
import time
from pathlib import Path

from pinfold.nodes.function.spec import ArtifactJob
from pinfold.nodes.function.work.attempt import Building, warm_up
from pinfold.nodes.function.work.given import Given
from pinfold.nodes.function.work.process import FunctionError, StoppedError
from pinfold.spec.errors import PinfoldError
from pinfold.store.tasks import Report, TaskBoard
from pinfold.worker.leader import Ending, WorkContext
from pinfold.worker.stopping import Stop

__all__ = ["Evaluating", "warm_up"]
_log = logging.getLogger(__name__)


class Evaluating(Building):
    """Each worker puts its share into the journal, from which the last one scores every set."""

    def __init__(self, job: ArtifactJob, scratch: Path) -> None:
        super().__init__(job, scratch)
        self._failure: str | None = None

    def do_share(self, task: int, stop: Stop) -> bool:
        board, started = TaskBoard.of(self._job), time.monotonic()

        def post(done: int) -> None:
            seconds = time.monotonic() - started
            report = Report(
                shards=1, shards_done=done, share=done, seconds=seconds, is_done=done > 0
            )
            board.post(task, report)

        post(0)
        self._working.mkdir(parents=True)
        try:
            given = Given(self._job, self._scratch / "share")
            self._call(self._job.replace(share=task), self._working, given, None, stop)
        except StoppedError:
            return True
        except PinfoldError as error:
            _log.error("%s%s", error.trace if isinstance(error, FunctionError) else "", error)
            self._failure = str(error)
            return False
        self._working.rmdir()
        post(1)
        return True

    def carry_out(self, attempt: WorkContext) -> Ending:
        if self._failure:
            attempt.writer.update(**self._job.header, files={}, files_sha256=None)
            return Ending("failed", self._failure)
        return super().carry_out(attempt)
