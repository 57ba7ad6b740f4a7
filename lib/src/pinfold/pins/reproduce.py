"""Training a stored run again, in its own environment, and comparing the two."""

import contextlib
import math
import os
import tempfile
from pathlib import Path

from pinfold.pins.contracts import runs_in
from pinfold.pins.rebuild import rebuild_environment, rebuild_experiment
from pinfold.pins.results import Outcome, read_outcome
from pinfold.pins.tools import run_program
from pinfold.pins.verdict import Verdict, compare, same_placement, usual_tolerance
from pinfold.spec.errors import InputError, PinfoldError, describe_error
from pinfold.store.damage import curve_faults, export_faults
from pinfold.store.documents import damaged
from pinfold.store.leases import empty_cache
from pinfold.store.location import Location
from pinfold.store.runs import FINAL_STATES, RunFolder


def reproduce(
    folder: RunFolder,
    steps: int | None = None,
    tolerance: float | None = None,
    extra: str = "",
    packages: str | None = None,
) -> Verdict:
    """A run that has not finished is checked as far as it has come."""
    old, record = read_outcome(folder), folder.read_record() or {}
    trained = [row["step"] for row in old["curve"] if row["step"]]
    if not trained:
        raise InputError(f"{old['name']} has not trained a step yet, so there is nothing to check.")
    whole = old["state"] in FINAL_STATES and (steps is None or steps >= len(trained))
    last_step = trained[:steps][-1]
    old["curve"] = [row for row in old["curve"] if row["step"] <= last_step]
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch, empty_cache() as variables:
        try:
            rebuild_experiment(folder.store, record, Path(scratch))
            python = rebuild_environment(folder.store, record, extra, packages)
        except (KeyError, TypeError, AttributeError) as error:
            raise damaged(folder.location / "record.json", f"it lacks {error}") from error
        command = [str(python), "launch.py", "--json", *["--stop-at", str(last_step)] * (not whole)]
        try:
            result = run_program(command, Path(scratch), os.environ | variables, True)
            (run,) = runs_in(result, old["name"])
        except InputError as error:
            raise PinfoldError(str(error)) from None
        if run["state"] == "failed":
            raise PinfoldError(f"{old['name']} failed when run again: {run['message']}")
        again = RunFolder(Location.parse(run["path"]))
        new = read_outcome(again)
        gaps = (record.get("curve") or {}).get("gaps", [])
        new["curve"] = [r for r in new["curve"] if not any(a <= r["step"] <= b for a, b in gaps)]
        if not whole:
            _end_at(old, folder, last_step)
            _end_at(new, again, last_step)
        if tolerance is None:
            tolerance = 0.0 if same_placement(old, new) else usual_tolerance(old)
        verdict = compare(old, new, tolerance, _export_distance(folder, again) if whole else None)
    # What `verify` would name makes no run the same, whatever the tolerance.
    faults = curve_faults(folder, record)
    if whole and "hf" in record["exports"] and (folder.location / "hf").exists():
        faults += export_faults(folder, record, "hf", "all")
    if faults:
        verdict.verdict, verdict.reasons = "different", [*verdict.reasons, *map(str, faults)]
    return verdict


def _end_at(outcome: Outcome, folder: RunFolder, step: int) -> None:
    kept = step in folder.checkpoints.steps()
    outcome.update(state="stopped", weights_sha256=kept and folder.checkpoints.weights_sha256(step))


def _export_distance(ours: RunFolder, theirs: RunFolder) -> float | None:
    """|a - b| / |a| over all exported weights, a tensor at a time."""
    import numpy as np
    from safetensors import SafetensorError, safe_open

    exports = [folder.location / "hf" for folder in (ours, theirs)]
    if not all(export.exists() for export in exports):
        return None
    apart = size = 0.0
    with contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(export.fetched()) for export in exports)
        try:
            for shard in second.glob("*.safetensors"):
                with safe_open(first / shard.name, "numpy") as a, safe_open(shard, "numpy") as b:
                    for name in b.keys():  # noqa: SIM118  (not a dict)
                        weights = a.get_tensor(name).astype(np.float64)
                        apart += float(np.square(weights - b.get_tensor(name)).sum())
                        size += float(np.square(weights).sum())
        except (SafetensorError, OSError, ValueError) as error:
            raise damaged(exports[0], describe_error(error)) from error
    distance = math.sqrt(apart / size) if size else math.nan
    return distance if math.isfinite(distance) else math.inf
