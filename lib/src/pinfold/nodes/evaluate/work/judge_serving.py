"""The judge's side of its guarded process, which can import nothing of the store."""

import numbers
import re
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from pinfold.guard import guarding
from pinfold.runner.calling import reporting_errors, require_no_children
from pinfold.runner.order import FunctionOrder
from pinfold.spec.errors import PinfoldError, brief
from pinfold.spec.loading import load_function


def serve_scores(order: FunctionOrder, connection: Connection) -> None:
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
        if value is None and named is returned:  # This score does not apply to this row.
            continue
        if not (isinstance(value, numbers.Real) and re.fullmatch(r"(?!count$)\w+", str(name))):
            raise PinfoldError(
                f"{function} returned {brief(returned)} for {where}. "
                "Return a number, or numbers under names of letters and _, other than count."
            )
        scores[str(name)] = float(value)
    return scores
