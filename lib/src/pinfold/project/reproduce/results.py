"""A run's outcome, and the outcomes that an experiment commits in `results/`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Required, TypedDict, cast

from pinfold.project.ids.differences import facts
from pinfold.store.documents import FORMAT, damaged, read_document
from pinfold.store.location import Location
from pinfold.store.metrics import read_metrics
from pinfold.store.records import Attempt, Row, SettingsJson, without_timings
from pinfold.store.runs import NodeFolder

Conditions = dict[str, Any]
"""The facts of an attempt that can change its result through rounding, by name."""
COMMITTED_SCALES = ("smoke", "laptop")
_FIELDS = {"name": str, "id": str, "state": str, "facts": dict, "placements": list, "curve": list}


class Outcome(TypedDict, total=False):
    """All that two nodes are compared on. It holds no path, host name or time."""

    name: Required[str]
    id: Required[str]

    # Only for a run.
    state: str
    weights_sha256: str | None
    facts: dict[str, SettingsJson]
    placements: list[Conditions]
    curve: list[Row]

    # Only for an artifact.
    scores: Row


def read_outcome(folder: NodeFolder) -> Outcome:
    record = folder.record()
    placements = [_placement(attempt) for attempt in record["attempts"] if "hardware" in attempt]
    return {
        "name": record["name"],
        "id": record["id"],
        "state": record["state"],
        "weights_sha256": record.get("weights_sha256"),
        "facts": facts(record),
        "placements": [
            placement for n, placement in enumerate(placements) if placement not in placements[:n]
        ],
        "curve": list(map(without_timings, read_metrics(folder.metrics))),
    }


def scores_among(artifacts: Iterable[Mapping[str, Any]]) -> list[Outcome]:
    """Return the outcomes of the artifacts in a launcher's JSON that have `eval/` metrics."""
    return [
        {"name": artifact["name"], "id": artifact["id"], "scores": scores}
        for artifact in artifacts
        if artifact.get("kind", "function") == "function"
        and (scores := {k: v for k, v in artifact["final"].items() if k.startswith("eval/")})
    ]


def step_of(row: Row) -> int:
    return cast(int, row["step"])


def final_metrics(outcome: Outcome) -> Row:
    return {name: value for row in outcome["curve"] for name, value in row.items()}


def results_file(experiment: Path, scale: str) -> Path:
    return experiment / "results" / f"{scale}.json"


def read_results(experiment: Path, scale: str, with_scores: bool = False) -> list[Outcome] | None:
    file = results_file(experiment, scale)
    document = read_document(Location.parse(file), ["runs"])
    if document is None:
        return None
    if not isinstance(document["runs"], list) or not all(map(_is_outcome, document["runs"])):
        raise damaged(file, "a run in it is incomplete")
    scored = document.get("scored", [])
    if not isinstance(scored, list) or not all(map(_has_scores, scored)):
        raise damaged(file, "scores in it are incomplete")
    return [*document["runs"], *(scored if with_scores else ())]


def encode_results(scale: str, outcomes: Sequence[Outcome]) -> bytes:
    """Encode outcomes as JSON with a line for each step, so a diff shows where a curve moved."""

    def encode(outcome: Outcome) -> str:
        head = "".join(
            f"  {json.dumps(k)}: {json.dumps(v)},\n" for k, v in outcome.items() if k != "curve"
        )
        curve = ",\n".join(f"   {json.dumps(row)}" for row in outcome["curve"])
        return f' {{\n{head}  "curve": [\n{curve}\n  ]\n }}'

    runs = ",\n".join(encode(outcome) for outcome in outcomes if "scores" not in outcome)
    text = f'{{"format": {FORMAT}, "scale": {json.dumps(scale)}, "runs": [\n{runs}\n]'
    if scored := [outcome for outcome in outcomes if "scores" in outcome]:
        text += f', "scored": {json.dumps(scored, indent=1)}'
    return f"{text}}}\n".encode()


def _has_scores(outcome: object) -> bool:
    return (
        isinstance(outcome, dict)
        and all(isinstance(outcome.get(key), str) for key in ("name", "id"))
        and isinstance(outcome.get("scores"), dict)
        and all(isinstance(value, int | float | None) for value in outcome["scores"].values())
    )


def _is_outcome(run: object) -> bool:
    def is_row(row: object) -> bool:
        numbers = isinstance(row, dict) and all(
            isinstance(v, int | float | None) for v in row.values()
        )
        return numbers and isinstance(row, dict) and isinstance(row.get("step"), int)

    return (
        isinstance(run, dict)
        and all(isinstance(run.get(key), kind) for key, kind in _FIELDS.items())
        and all(isinstance(part, dict) for part in [*run["facts"].values(), *run["placements"]])
        and all(map(is_row, run["curve"]))
    )


def _placement(attempt: Attempt) -> Conditions:
    hardware = {key: value for key, value in attempt["hardware"].items() if key != "peak_flops"}
    flags = {name: value for name, value in attempt.get("environment", {}).items() if _rounds(name)}
    is_spread = hardware.get("devices", 1) > 1 and {"mesh", "hosts"} <= attempt.keys()
    return {
        **hardware,
        **{key: attempt.get(key) for key in ("attention", "microbatch")},
        "gradient_checkpointing": attempt.get("execution", {}).get("gradient_checkpointing"),
        **({"compiled": attempt["compiled"]} if "compiled" in attempt else {}),
        **flags,
        **(_spread(attempt) if is_spread else {}),
    }


def _spread(attempt: Attempt) -> Conditions:
    return {"mesh": " x ".join(map(str, attempt["mesh"])), "hosts": len(attempt["hosts"])}


def _rounds(variable: str) -> bool:
    return not any(part in variable for part in ("JAX_PLATFORMS", "CACHE", "XLA_PYTHON_CLIENT_"))
