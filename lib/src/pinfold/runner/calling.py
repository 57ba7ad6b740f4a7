"""Calling a function in its own process: what every kind of function shares, and an artifact's."""

import contextlib
import math
import numbers
import os
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pinfold.guard import children, guarding
from pinfold.guard.reports import GuardReport, merged
from pinfold.runner.failures import explain_function
from pinfold.runner.order import FunctionOrder
from pinfold.spec.errors import PinfoldError, brief
from pinfold.spec.loading import load_function

_WHAT_TO_RETURN = "Return None, or numbers by name, and write all else into its folder."
inner_reports: list[GuardReport] = []
"""Holds the guard's reports on experiment functions that the harness called, such as judges."""


@contextlib.contextmanager
def reporting_errors(order: FunctionOrder, connection: Connection) -> Iterator[None]:
    """Send the worker any error, and end the process without waiting for what it has started."""
    try:
        yield
    except (Exception, SystemExit) as error:
        explained = explain_function(error, order.secrets, order.code)
        children.end_children()
        connection.send(("error", explained))
        os._exit(1)


def require_no_children() -> None:
    if names := children.end_children():
        raise PinfoldError(
            f"The function returned while {' and '.join(names)}, which it had started, was still "
            "running. Wait for each process, and close each pool, before it returns."
        )


def call_artifact(order: FunctionOrder, connection: Connection) -> None:
    """Call an artifact's function on the folder that the worker names, and send its metrics."""
    out = Path(connection.recv())
    with reporting_errors(order, connection):
        metrics = _as_metrics(load_function(order.call)(out, **order.arguments))
        if order.policy:
            require_no_children()
        connection.send(("done", (metrics, merged([guarding.report(), *inner_reports]))))


def _as_metrics(returned: object) -> dict[str, float | None]:
    if returned is None:
        return {}
    if not isinstance(returned, Mapping):
        raise PinfoldError(f"The function returned {brief(returned)}. {_WHAT_TO_RETURN}")
    return {str(name): _as_number(name, value) for name, value in returned.items()}


def _as_number(name: object, value: Any) -> float | None:
    """Return a metric as a plain number, or None if it is not finite, as in a run's record."""
    if getattr(value, "shape", None) == ():  # A scalar of NumPy, JAX or torch.
        value = value.item()
    if not isinstance(value, numbers.Real | None):
        raise PinfoldError(f"The function returned {brief(value)} as {name}. {_WHAT_TO_RETURN}")
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if value is not None and math.isfinite(value) else None
