"""A run's curves, cut down to what a plot can show without losing a spike."""

import contextlib
from typing import Any

import numpy as np

from pinfold.analysis.overview import Stored
from pinfold.spec.errors import describe_error
from pinfold.store.cache import cache_folder, note_use
from pinfold.store.damage import curve_faults
from pinfold.store.documents import (
    UnreadableError,
    damaged,
    digest,
    read_sealed,
    sealed,
    write_document,
)
from pinfold.store.location import Location
from pinfold.store.runs import FINAL_STATES

PLOTTED = (
    *("train/loss", "eval/loss", "throughput/tokens_per_second"),
    *("train/reward", "eval/reward", "train/kl", "eval/kl"),
)
BUCKETS = 500
"""A long curve is cut into this many ranges of steps, of which each keeps its extremes."""
Curves = dict[str, list[list[float]]]
"""Each metric's steps, then its values."""


def curves_of(run: Stored) -> Curves:
    """Return a run's curves. Those of a long, finished run are read once and then cached."""
    if run.status.state not in FINAL_STATES or run.status.step <= 2 * BUCKETS:
        return _read(run.folder.metrics)
    key = digest([str(run.folder.location), run.record, PLOTTED, BUCKETS, "sealed"])
    kept = Location.parse(cache_folder("curves") / key)
    with contextlib.suppress(UnreadableError):
        if cached := read_sealed(kept, ["curves", "sha256"]):
            note_use(cache_folder("curves") / key)
            return dict(cached["curves"])
    curves = _read(run.folder.metrics)
    # What is read from a damaged file must not outlast its repair.
    if run.status.record and not curve_faults(run.folder, run.status.record):
        write_document(kept, sealed({"curves": curves}))
    return curves


def extremes(values: Any) -> Any:
    """Return the indices of the first and last value, and of each bucket's lowest and highest."""
    size = -(-len(values) // BUCKETS)
    if size <= 2:
        return np.arange(len(values))
    buckets = np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
    starts = size * np.arange(len(buckets))
    return np.unique(
        [0, len(values) - 1, *(starts + buckets.argmin(1)), *(starts + buckets.argmax(1))]
    )


def _read(file: Location) -> Curves:
    import pyarrow
    import pyarrow.json

    content = file.read() if file.exists() else b""
    # The last line may still be being written.
    if not (whole := content.rfind(b"\n") + 1):
        return {}
    columns = [("step", pyarrow.int64()), *((name, pyarrow.float64()) for name in PLOTTED)]
    options = pyarrow.json.ParseOptions(pyarrow.schema(columns), unexpected_field_behavior="ignore")
    try:
        rows = pyarrow.json.read_json(pyarrow.py_buffer(content)[:whole], parse_options=options)
    except pyarrow.ArrowInvalid as error:
        raise damaged(file, describe_error(error)) from None
    curves, steps = {}, rows["step"].to_numpy()
    for name in PLOTTED:
        values = rows[name].to_numpy()
        (logged,) = np.nonzero(np.isfinite(values))
        if len(kept := logged[extremes(values[logged])]):
            curves[name] = [
                steps[kept].tolist(),
                [float(f"{v:.6g}") for v in values[kept].tolist()],
            ]
    return curves
