"""Deciding whether a run came out the same again."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pinfold.project.ids.differences import Facts, differences, facts, merged
from pinfold.project.reproduce import tolerances
from pinfold.project.reproduce.results import Outcome, step_of
from pinfold.project.reproduce.tolerances import TOLERANCES
from pinfold.store.outputs import output_files
from pinfold.store.records import Row
from pinfold.store.runs import NodeFolder

_SCORES_LOOSER = 10
"""The factor on the tolerance of scores, which amplify the rounding of the run before them."""
_SMOOTH = ("loss", "bits_per_byte", "margin", "perplexity")
"""Continuous scores. Any other may count wins or samples, so may move by its standard error."""
_MOST_FILES = 5


@dataclass
class Verdict:
    name: str
    id: str
    verdict: Literal["identical", "within tolerance", "different"]
    steps: int
    tolerance: float
    largest_error: float = 0.0
    first_different_step: int | None = None
    reasons: list[str] = field(default_factory=list)
    """The reasons for a verdict of `different`."""
    other_differences: list[str] = field(default_factory=list)
    network: bool = False
    """Whether the node has network access."""

    def __str__(self) -> str:
        over = f" over {self.steps:,} steps" if self.steps else ""
        summary = {
            "identical": f"identical{over}",
            "within tolerance": f"within tolerance{over}: largest relative "
            f"difference {self.largest_error:.1e}, allowed {self.tolerance:g}",
            "different": f"different: {'; '.join(self.reasons)}",
        }[self.verdict]
        notes = list(self.other_differences)
        if self.network:
            notes.append("It has the network open, and what it fetches is not in its id.")
        return "\n".join([f"{self.name}: {summary}", *(f"  {note}" for note in notes)])


def usual_tolerance(outcome: Outcome) -> float:
    settings = outcome["facts"].get("settings", {})
    usual = TOLERANCES.get(settings.get("train.precision", ""), TOLERANCES["float32"])
    return float(settings.get("torch.tolerance") or usual)


def same_placement(a: Outcome, b: Outcome) -> bool:
    """Return whether both ran on the same CPU set-up, where every bit must match."""
    return bool(
        a["placements"] == b["placements"]
        and all(
            placement.get("platform") == "cpu" and "features" in placement
            for placement in a["placements"]
        )
    )


def compare(
    old: Outcome, new: Outcome, tolerance: float, weights_error: float | None = None
) -> Verdict:
    """Compare two runs' curves, states and weights.

    `weights_error` is the relative distance between the two exports, if both exist.
    """
    steps = sum(step_of(row) > 0 for row in old["curve"])
    verdict = Verdict(old["name"], old["id"], "identical", steps, tolerance)
    sections = {path.split(".")[0] for path in old["facts"].get("settings", {}) if "." in path}
    for metric, before, after in _unequal(old["curve"], new["curve"]):
        error = tolerances.scaled_error(metric, before, after, tolerance, sections)
        if error > tolerance:
            step = verdict.first_different_step = step_of(before or after)
            then, now = (row.get(metric, "missing") for row in (before, after))
            verdict.reasons.append(f"step {step} has {metric} {now}, not {then}")
            break
        verdict.verdict = "within tolerance"
        verdict.largest_error = max(verdict.largest_error, error)
    if old["state"] != new["state"]:
        verdict.reasons.append(f"it ended {new['state']}, not {old['state']}")
    hashes = old.get("weights_sha256"), new.get("weights_sha256")
    if weights_error and weights_error > tolerances.of_weights(tolerance):
        verdict.reasons.append(f"the exported weights are {weights_error:.1e} apart")
    elif all(hashes) and hashes[0] != hashes[1]:
        if not tolerance or weights_error == 0:
            verdict.reasons.append(f"the weights hash to {hashes[1]}, not {hashes[0]}")
        verdict.verdict = "within tolerance"
    if verdict.reasons:
        verdict.verdict = "different"
    if verdict.verdict != "identical":
        verdict.other_differences = [str(d) for d in differences(_context(old), _context(new))]
    return verdict


def compare_scores(old: Outcome, new: Outcome, tolerance: float) -> Verdict:
    verdict = Verdict(old["name"], old["id"], "identical", 0, tolerance)
    old_scores, new_scores = old.get("scores", {}), new.get("scores", {})
    for metric, before in old_scores.items():
        after: Any = new_scores.get(metric, "missing")
        if before == after or metric.endswith("_stderr"):
            continue
        least_size = tolerances.LEAST_MARGIN if metric.endswith("/margin") else 0
        error = tolerances.relative_error(before, after, least_size)
        errors = (side.get(f"{metric}_stderr") or 0 for side in (old_scores, new_scores))
        is_noise = math.isfinite(error) and abs(before - after) <= max(errors) * (1 + 1e-9)
        if error <= tolerance:
            verdict.largest_error = max(verdict.largest_error, error)
        elif tolerance and is_noise and not metric.endswith(_SMOOTH):
            verdict.other_differences.append(f"{metric} is {after}: within a standard error")
        else:
            verdict.reasons.append(f"{metric} is {after}, not {before}")
        verdict.verdict = "different" if verdict.reasons else "within tolerance"
    del verdict.reasons[_MOST_FILES:]
    return verdict


def compare_outputs(stored: NodeFolder, again: NodeFolder) -> Verdict:
    """Compare two artifacts by their records. A file is the same only if its bytes are."""
    old, new = stored.record(), again.record()
    listed = (output_files(stored, old), output_files(again, new))
    before, after = ({name: entry["sha256"] for name, entry in files.items()} for files in listed)
    how = {(True, True): "has other bytes", (True, False): "is missing", (False, True): "is new"}
    files = [name for name in sorted(before | after) if before.get(name) != after.get(name)]
    reasons = [f"{name} {how[name in before, name in after]}" for name in files[:_MOST_FILES]]
    reasons += (
        [f"{len(files) - _MOST_FILES:,} more files differ"] if len(files) > _MOST_FILES else []
    )
    reasons += [
        f"{name} is {new['final'].get(name)}, not {old['final'].get(name)}"
        for name in old["final"] | new["final"]
        if old["final"].get(name) != new["final"].get(name)
    ]
    verdict = Verdict(old["name"], old["id"], "different" if reasons else "identical", 0, 0)
    if reasons:
        verdict.reasons = reasons
        verdict.other_differences = list(map(str, differences(facts(old), facts(new))))
    return verdict


def compare_sweeps(
    old: list[Outcome], new: list[Outcome], tolerance: float | None, ids_must_match: bool
) -> list[Verdict]:
    """Compare two lists of runs, matched by name. A run on one side only is a difference."""
    if not any("scores" in outcome for outcome in old):  # Older results hold no scores.
        new = [outcome for outcome in new if "scores" not in outcome]
    before, after = ({run["name"]: run for run in runs} for runs in (old, new))
    loosest = max((usual_tolerance(outcome) for outcome in old if "facts" in outcome), default=0)
    verdicts = []
    for name, run in (before | after).items():
        if name not in before or name not in after:
            why = "it is a new run" if name in after else "the experiment no longer has this run"
            verdicts.append(Verdict(name, run["id"], "different", 0, 0, reasons=[why]))
            continue
        if "scores" in run or "scores" in before[name]:
            usual = max(loosest, TOLERANCES["float32"]) * _SCORES_LOOSER
            sides = (before[name], run)
            verdicts.append(compare_scores(*sides, usual if tolerance is None else tolerance))
            continue
        allowed = usual_tolerance(before[name]) if tolerance is None else tolerance
        verdict = compare(before[name], run, allowed)
        if ids_must_match and verdict.id != run["id"]:
            verdict.verdict = "different"
            verdict.reasons.append(f"its id is now {run['id']}, not {verdict.id}")
            verdict.other_differences = list(
                map(str, differences(_context(before[name]), _context(run)))
            )
        verdicts.append(verdict)
    return verdicts


def _context(outcome: Outcome) -> Facts:
    placements = [{"placement": placement} for placement in outcome["placements"] or [{}]]
    return {**outcome["facts"], **merged(placements)}


def _unequal(old: list[Row], new: list[Row]) -> Iterator[tuple[str, Row, Row]]:
    """Yield each metric that differs, with both rows of its step. The losses come first.

    A metric that only a later harness logs is no difference.
    """
    absent: Row = {}
    for before, after in itertools.zip_longest(old, new, fillvalue=absent):
        for metric in sorted(before or ["train/loss"], key=lambda name: "loss" not in name):
            if before.get(metric, "missing") != after.get(metric, "missing"):
                yield metric, before, after
