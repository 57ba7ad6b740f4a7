"""The process in which an artifact's function runs. The worker stays free to watch and stop it."""

import importlib
import json
import math
import numbers
import os
import signal
import sys
import threading
import traceback
from collections.abc import Mapping
from pathlib import Path

from pinfold.project.signature import checked_options
from pinfold.project.source import parse
from pinfold.spec.errors import PinfoldError, brief
from pinfold.spec.job import ArtifactJob
from pinfold.store.documents import Document
from pinfold.worker.failures import explain
from pinfold.worker.imports import restrict_imports


def _die_with_worker(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _call(job: ArtifactJob, order: Document) -> Document:
    artifact = job.artifact
    file = Path(order["code"], f"{artifact.module}.py")
    # Again here, since JSON has made a list of each tuple.
    options = checked_options(artifact, parse(file.read_bytes(), file.name))
    if artifact.module in sys.modules:
        raise PinfoldError(f"Python has a module named {artifact.module}. Rename {file.name}.")
    function = getattr(importlib.import_module(artifact.module), artifact.function.split(":")[1])
    inputs = {name: Path(path) for name, path in order["inputs"].items()}
    return _as_metrics(function(Path(order["out"]), **inputs, **options))


def _as_metrics(returned: object) -> Document:
    """As in a run's record, a value that is not finite is null."""
    if returned is None:
        return {}
    if not isinstance(returned, Mapping) or not all(
        isinstance(name, str) and isinstance(value, numbers.Real)
        for name, value in returned.items()
    ):
        raise PinfoldError(
            f"The function returned {brief(returned)}. Return None, or numbers by name, and write "
            "all else into its folder."
        )
    return {
        name: int(value) if isinstance(value, numbers.Integral) else _finite(float(value))
        for name, value in returned.items()
    }


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _report(error: BaseException, job: ArtifactJob, code: str) -> str:
    """Prints the traceback from the experiment's first frame on, and returns one line."""
    details = traceback.TracebackException.from_exception(error)
    own = [frame for frame in details.stack if frame.filename.startswith(code)]
    if own:
        del details.stack[: details.stack.index(own[0])]
    print("".join(details.format()).replace(f"{code}/", ""), end="", file=sys.stderr)
    message = explain(error, job)
    if isinstance(error, FileNotFoundError):
        message = (
            f"There is no {error.filename or error}. A function runs away from the experiment's "
            "folder, and gets only its inputs: declare the file there."
        )
    return f"{Path(own[-1].filename).name}, line {own[-1].lineno}: {message}" if own else message


def main() -> None:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # The worker acts on the time limit's warning.
    threading.Thread(target=_die_with_worker, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    order = json.loads(Path(sys.argv[1]).read_bytes())
    job = ArtifactJob.from_dict(order["job"])
    restrict_imports(job)
    sys.path.insert(0, order["code"])
    try:
        answer: Document = {"metrics": _call(job, order)}
    except (Exception, SystemExit) as error:
        answer = {"error": _report(error, job, order["code"])}
    Path(order["answer"]).write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
