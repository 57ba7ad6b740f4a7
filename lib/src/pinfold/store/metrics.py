"""`metrics.jsonl`: one line for each step, however often the run resumed."""

import json
import math
import statistics
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from pinfold.store.append_log import AppendLog
from pinfold.store.checksums import crc32, spelled
from pinfold.store.documents import UnreadableError, damaged
from pinfold.store.location import Location
from pinfold.store.records import CurveMark, Row

SPEED = "throughput/tokens_per_second"
_TAIL_BYTES = 16_384


class MetricsWriter:
    """A writer that appends to a run's curve, after dropping the steps past `resume_step`.

    `mark` is what `self.mark` gave at that step. The run takes its last metrics from the mark, and
    not from the file.
    """

    def __init__(self, location: Location, resume_step: int, mark: CurveMark | None = None) -> None:
        self._file = AppendLog(location)
        self._size = self._crc = 0
        self.final: Row = {}
        """The last value of each metric."""
        self.gaps: list[list[int]] = []
        """The first and last step of each stretch that the file has lost."""
        self._first: int | None = mark["first_step"] if mark else None
        with self._file.path.open("rb") as file:
            self._keep(file, resume_step, location)
        if mark:
            self._compare(mark, resume_step, location)
        self._file.truncate(self._size)

    @property
    def mark(self) -> CurveMark:
        return {
            "size": self._size,
            "crc32": spelled(self._crc),
            "first_step": self._first,
            "gaps": self.gaps,
            "final": dict(self.final),
        }

    def append(self, values: Mapping[str, float]) -> None:
        row: Row = {key: value if math.isfinite(value) else None for key, value in values.items()}
        line = json.dumps(row) + "\n"
        with self._file.path.open("a") as file:
            file.write(line)
        self._count(line.encode(), row)

    def rows(self) -> Iterator[Row]:
        return read_metrics(Location(str(self._file.path)))

    def publish(self) -> None:
        self._file.publish()

    def complete(self) -> None:
        self._file.complete()

    def _count(self, line: bytes, row: Row) -> None:
        self._size, self._crc = self._size + len(line), zlib.crc32(line, self._crc)
        self._first = int(row["step"] or 0) if self._first is None else self._first
        self.final |= row

    def _keep(self, lines: Iterable[bytes], last: int, location: Location) -> None:
        for number, line in enumerate(lines, 1):
            if self.final.get("step") == last or not line.endswith(b"\n"):
                break
            row = _parse(line, location, number)
            if (row["step"] or 0) > last:
                break
            self._note_gap(before=int(row["step"] or 0))
            self._count(line, row)
        self._note_gap(before=last + 1)

    def _note_gap(self, before: int) -> None:
        if self._first is not None:
            expected = int(self.final["step"] or 0) + 1 if self.final else self._first
            self.gaps += [[expected, before - 1]] if expected < before else []

    def _compare(self, mark: CurveMark, step: int, location: Location) -> None:
        is_same = (self._size, spelled(self._crc)) == (mark["size"], mark["crc32"])
        if not is_same and self.gaps == mark["gaps"]:
            raise changed_curve(location, f"a line up to step {step} is not what was written")
        self.final = dict(mark["final"])


def describe_gaps(gaps: Sequence[Sequence[int]]) -> str:
    spans = [f"step {a}" if a == b else f"steps {a} to {b}" for a, b in gaps]
    return f"it has a gap, and is missing {', '.join(spans[:10])}"


def curve_fault(location: Location, mark: CurveMark, reads: bool = True) -> str | None:
    """Return what is wrong, unless the file starts with what it held when the mark was taken."""
    size = location.size() if location.exists() else 0
    if size < mark["size"]:
        return f"it has {size:,} bytes, and was written with {mark['size']:,}"
    is_same = not (reads and mark["size"]) or crc32(location, mark["size"]) == mark["crc32"]
    return None if is_same else "its content is not what was written"


def steady_speed(rows: Iterable[Row], first_steps: Collection[int]) -> float | None:
    """Return the median tokens a second, without each attempt's first step, which compiles."""
    speeds = {row.get("step"): speed for row in rows if (speed := row.get(SPEED))}
    steady = [speed for step, speed in speeds.items() if step not in first_steps]
    return round(statistics.median(steady), 1) if steady else None


def read_metrics(location: Location) -> Iterator[Row]:
    """Yield the row of every whole line. A last line that is still being written is left out."""
    try:
        with location.open() as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n"):
                    yield _parse(line, location, number)
    except FileNotFoundError:
        return


def latest_rows(location: Location) -> list[Row]:
    """Return the rows of the latest steps, reading only the end of the file."""
    try:
        lines = location.read(-_TAIL_BYTES).split(b"\n")[:-1]
    except FileNotFoundError:
        return []
    rows = []
    for line in lines:
        try:
            rows.append(dict(json.loads(line)))
        except (ValueError, TypeError):
            continue  # The first line is usually cut.
    return rows


def latest_metrics(location: Location) -> Row:
    """Return the last value of each metric among the latest steps."""
    return {name: value for row in latest_rows(location) for name, value in row.items()}


def changed_curve(location: Location, why: str) -> UnreadableError:
    return damaged(location, why, "Restore it, or move it away to go on without those steps.")


def _parse(line: bytes, location: Location, number: int) -> Row:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict) or not isinstance(row.get("step"), int):
        raise changed_curve(location, f"line {number} is not a step's metrics")
    return row
