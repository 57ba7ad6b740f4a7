"""The experiment's judge of a set of answers, in a guarded process of its own.

Each set has a new process, so that its scores do not depend on which other sets were scored.
"""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pinfold.guard.reports import GuardReport
from pinfold.nodes.evaluate.spec import Answers
from pinfold.nodes.evaluate.work.judge_serving import serve_scores
from pinfold.nodes.function.spec import ArtifactJob
from pinfold.nodes.function.work.given import readable_for
from pinfold.nodes.function.work.process import FunctionError, FunctionProcess, guard_policy
from pinfold.spec.components import module_of

OwnJudge = Callable[[str, dict[str, Any], str], dict[str, float]]
"""A function that takes a model's text, the row and the row's place, and returns named scores."""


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
