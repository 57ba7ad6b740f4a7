"""The process in which an artifact's function runs. The worker stays free to watch and stop it."""

import json
import math
import numbers
import os
import signal
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pinfold.spec.errors import PinfoldError, brief
from pinfold.spec.job import ArtifactJob
from pinfold.spec.loading import load_component
from pinfold.spec.signature import Call
from pinfold.store.documents import Document
from pinfold.worker.failures import explain_function
from pinfold.worker.imports import restrict_imports

_WHAT_TO_RETURN = "Return None, or numbers by name, and write all else into its folder."


def _die_with_worker(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _call(job: ArtifactJob, order: Document) -> Document:
    artifact = job.artifact
    function, options = load_component(Call.of(artifact))
    inputs = {name: Path(path) for name, path in order["inputs"].items()}
    return _as_metrics(function(Path(order["out"]), **inputs, **job.arguments, **options))


def _as_metrics(returned: object) -> Document:
    if returned is None:
        return {}
    if not isinstance(returned, Mapping):
        raise PinfoldError(f"The function returned {brief(returned)}. {_WHAT_TO_RETURN}")
    return {str(name): _as_number(name, value) for name, value in returned.items()}


def _as_number(name: object, value: Any) -> float | None:
    """As in a run's record, a value that is not finite is null."""
    if getattr(value, "shape", None) == ():  # A scalar of NumPy, JAX or torch.
        value = value.item()
    if not isinstance(value, numbers.Real | None):
        raise PinfoldError(f"The function returned {brief(value)} as {name}. {_WHAT_TO_RETURN}")
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if value is not None and math.isfinite(value) else None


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
        message, trace = explain_function(error, job, order["code"])
        print(trace, end="", file=sys.stderr)
        answer = {"error": message}
    Path(order["answer"]).write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
