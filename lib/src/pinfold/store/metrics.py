"""`metrics.jsonl`: one line for each step, however often the run resumed."""

import json
import math
from collections.abc import Iterator, Mapping

from pinfold.store.documents import damaged
from pinfold.store.growing import GrowingFile
from pinfold.store.location import Location

Row = dict[str, float | None]
"""A step's metrics. JSON has no NaN, so a value that is not finite is None."""
_TAIL_BYTES = 16_384


class MetricsWriter:
    """Appends to a run's curve, after dropping the steps past `resume_step`."""

    def __init__(self, location: Location, resume_step: int) -> None:
        self._file = GrowingFile(location)
        self.final: Row = {}
        """The last value of each metric."""
        with self._file.path.open("r+b") as file:
            kept = 0
            for number, line in enumerate(file, 1):
                if self.final.get("step") == resume_step or not line.endswith(b"\n"):
                    break
                row = _parse(line, location, number)
                if (row["step"] or 0) > resume_step:
                    break
                kept += len(line)
                self.final |= row
            file.truncate(kept)
        self.publish()

    def append(self, values: Mapping[str, float]) -> None:
        row: Row = {key: value if math.isfinite(value) else None for key, value in values.items()}
        with self._file.path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        self.final |= row

    def publish(self) -> None:
        self._file.publish()


def read_metrics(location: Location) -> Iterator[Row]:
    """Every whole line. A last line that is still being written is left out."""
    try:
        with location.open() as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n"):
                    yield _parse(line, location, number)
    except FileNotFoundError:
        return


def latest_metrics(location: Location) -> Row:
    """The last value of each metric among the latest steps, in constant time."""
    try:
        lines = location.read(-_TAIL_BYTES).split(b"\n")[:-1]
    except FileNotFoundError:
        return {}
    latest: Row = {}
    for line in lines:
        try:
            latest |= json.loads(line)
        except (ValueError, TypeError):
            continue  # The first line is usually cut.
    return latest


def _parse(line: bytes, location: Location, number: int) -> Row:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict) or not isinstance(row.get("step"), int):
        raise damaged(location, f"line {number} is not a step's metrics")
    return row
