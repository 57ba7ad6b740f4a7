"""Making a stored node again, in its own environment, and comparing the two."""

import contextlib
import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pinfold.nodes.registry import class_of_stored
from pinfold.project.reproduce.contracts import answer_of
from pinfold.project.reproduce.rebuild import rebuild_environment, rebuild_experiment
from pinfold.project.reproduce.results import Outcome, read_outcome, step_of
from pinfold.project.reproduce.verdict import (
    Verdict,
    compare,
    compare_outputs,
    same_placement,
    usual_tolerance,
)
from pinfold.spec.declarations import recorded_variables
from pinfold.spec.errors import InputError, PinfoldError, describe_error
from pinfold.store.damage import Fault, curve_faults, export_faults
from pinfold.store.documents import damaged
from pinfold.store.leases import empty_cache
from pinfold.store.location import Location
from pinfold.store.needs import ancestry
from pinfold.store.outputs import output_faults
from pinfold.store.records import Record
from pinfold.store.runs import FINAL_STATES, NodeFolder, is_artifact
from pinfold.store.superseded import opens_network
from pinfold.tools import run_program


def reproduce(
    folders: Sequence[NodeFolder],
    steps: int | None = None,
    tolerance: float | None = None,
    extra: str = "",
    packages: str | None = None,
    chain: bool = False,
) -> list[Verdict]:
    """Make each node again, and compare it with the stored one.

    With `chain`, its ancestors are made again first, and it reads their new outputs.
    """
    wanted, verdicts = {folder.location.name for folder in folders}, []
    with contextlib.ExitStack() as stack:
        again = _Again(tolerance, extra, packages)
        for folder in [ancestor for ancestor, _ in ancestry(folders)] if chain else folders:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pinfold-")))
            record = folder.record()
            if is_artifact(record):
                verdicts.append(again.build(folder, record, scratch))
            else:
                last = steps if folder.location.name in wanted else None
                verdicts.append(again.train(folder, record, scratch, last))
            verdicts[-1].network = opens_network(record)
            if not chain:
                stack.close()
                again.remade.clear()
    return verdicts


@dataclass
class _Again:
    tolerance: float | None
    extra: str
    packages: str | None
    remade: dict[str, NodeFolder] = field(default_factory=dict)

    def build(self, folder: NodeFolder, record: Record, scratch: Path) -> Verdict:
        if record["spec"]["function"].endswith("tokenizing:Tokenizing"):
            raise InputError(
                f"{record['name']} holds only tokens. Reproduce a run that reads them."
            )
        if record["state"] != "done":
            raise InputError(f"{record['name']} has not been built, so there is nothing to check.")
        again = self._launch(folder, record, scratch, [])
        verdict = compare_outputs(folder, again)
        # An output that was deleted to make room is still described by its record.
        is_kept = folder.output.exists()
        return _with_faults(
            verdict, output_faults(folder, record, thorough=True) if is_kept else []
        )

    def train(
        self, folder: NodeFolder, record: Record, scratch: Path, steps: int | None
    ) -> Verdict:
        """Train a run again and compare the two. An unfinished run is checked as far as it got."""
        old = read_outcome(folder)
        trained = [step_of(row) for row in old["curve"] if step_of(row)]
        if not trained:
            raise InputError(
                f"{old['name']} has not trained a step yet, so there is nothing to check."
            )
        whole = old["state"] in FINAL_STATES and (steps is None or steps >= len(trained))
        last_step = trained[:steps][-1]
        old["curve"] = [row for row in old["curve"] if step_of(row) <= last_step]
        again = self._launch(
            folder, record, scratch, ["--stop-at", str(last_step)] if not whole else []
        )
        new = read_outcome(again)
        gaps = curve["gaps"] if (curve := record.get("curve")) else []
        new["curve"] = [r for r in new["curve"] if not any(a <= step_of(r) <= b for a, b in gaps)]
        if not whole:
            _end_at(old, folder, last_step)
            _end_at(new, again, last_step)
        tolerance = self.tolerance
        if tolerance is None:
            tolerance = 0.0 if same_placement(old, new) else usual_tolerance(old)
        verdict = compare(old, new, tolerance, export_distance(folder, again) if whole else None)
        faults = curve_faults(folder, record)
        if whole and "hf" in record["exports"] and (folder.location / "hf").exists():
            faults += export_faults(folder, record, "hf", "all")
        return _with_faults(verdict, faults)

    def _launch(
        self, folder: NodeFolder, record: Record, scratch: Path, options: list[str]
    ) -> NodeFolder:
        try:
            rebuild_experiment(folder, record, scratch, self.remade)
            python = rebuild_environment(folder, record, self.extra, self.packages)
        except (KeyError, TypeError, AttributeError) as error:
            raise damaged(folder.location / "record.json", f"it lacks {error}") from error
        with empty_cache() as variables:
            command = [str(python), "launch.py", "--json", *options]
            wanted = {
                **os.environ,
                **recorded_variables(class_of_stored(record), record["inputs"]),
                **variables,
            }
            environment = {name: value for name, value in wanted.items() if value is not None}
            result = run_program(command, scratch, environment, True)
        try:
            (node,) = answer_of(result, record["name"])[
                "artifacts" if is_artifact(record) else "runs"
            ]
        except InputError as error:
            raise PinfoldError(str(error)) from None
        if node["state"] == "failed":
            raise PinfoldError(f"{record['name']} failed when run again: {node['message']}")
        path = node["path"].removesuffix("/out")
        self.remade[folder.location.name] = NodeFolder(Location.parse(path))
        return self.remade[folder.location.name]


def _with_faults(verdict: Verdict, faults: Sequence[Fault]) -> Verdict:
    """Mark the verdict as different if `verify` would report faults, whatever the tolerance."""
    if faults:
        verdict.verdict, verdict.reasons = "different", [*verdict.reasons, *map(str, faults)]
    return verdict


def _end_at(outcome: Outcome, folder: NodeFolder, step: int) -> None:
    kept = step in folder.checkpoints.steps()
    outcome["state"] = "stopped"
    outcome["weights_sha256"] = folder.checkpoints.weights_sha256(step) if kept else None


def export_distance(ours: NodeFolder, theirs: NodeFolder) -> float | None:
    """Return |a - b| / |a| over all exported weights, reading one tensor at a time."""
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
