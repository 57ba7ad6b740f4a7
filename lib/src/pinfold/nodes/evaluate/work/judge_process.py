"""The experiment's judge of a set of answers, in a guarded process of its own.

Each set has a new process, so that its scores do not depend on which other sets were scored.
"""

import contextlib
import numbers
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pinfold.guard import guarding
from pinfold.guard.reports import GuardReport
from pinfold.nodes.evaluate.spec import Answers
from pinfold.nodes.function.spec import ArtifactJob
from pinfold.nodes.function.work.given import readable_for
from pinfold.nodes.function.work.process import FunctionError, FunctionProcess, guard_policy
from pinfold.runner.calling import reporting_errors, require_no_children
from pinfold.runner.order import Order
from pinfold.spec.components import module_of
from pinfold.spec.errors import PinfoldError, brief
from pinfold.spec.loading import load_function

OwnJudge = Callable[[str, dict[str, Any], str], dict[str, float]]
"""It takes a model's text, the row, and where that row is, and returns scores by name."""


@contextlib.contextmanager
def judging(settings: Answers, job: ArtifactJob, reports: list[GuardReport]) -> Iterator[OwnJudge]:
    """Yield a set's judge, and add the guard's report to `reports` at the end."""
    call = settings.call
    code = next(Path(f) for f in sys.path if Path(f, f"{module_of(call.function)}.py").is_file())
    with tempfile.TemporaryDirectory(prefix="", dir=code.parent) as folder:
        policy = guard_policy(job, settings, code, Path(folder), readable_for(settings.inputs))
        working = Path(policy.writable[0])
        process = FunctionProcess(serve_scores, job, call, code, policy, working)
        with contextlib.closing(process):

            def ask(question: object) -> Any:
                process.send(question)
                try:
                    return process.receive()[1]
                except FunctionError as error:
                    print(error.trace, end="", file=sys.stderr)
                    raise

            yield lambda *question: ask(question)
            reports.append(ask(None))


def serve_scores(order: Order, connection: Connection) -> None:
    with reporting_errors(order, connection):
        function = load_function(order.call)
        while question := connection.recv():
            text, row, where = question
            connection.send(("scores", _as_scores(function(text, row), order.call.function, where)))
        require_no_children()
        connection.send(("done", guarding.report()))


def _as_scores(returned: Any, function: str, where: str) -> dict[str, float]:
    named = returned if isinstance(returned, Mapping) else {"score": returned}
    scores = {}
    for name, value in named.items():
        value = value.item() if getattr(value, "shape", None) == () else value
        if value is None and named is returned:  # It does not apply to this row.
            continue
        if not (isinstance(value, numbers.Real) and re.fullmatch(r"(?!count$)\w+", str(name))):
            raise PinfoldError(
                f"{function} returned {brief(returned)} for {where}. "
                "Return a number, or numbers under names of letters and _, other than count."
            )
        scores[str(name)] = float(value)
    return scores
