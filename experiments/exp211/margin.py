"""The difference between the model's loss and the baseline's, paired by chain."""

import json
import statistics
from pathlib import Path


def compare(out: Path, model: Path, baseline: Path) -> dict[str, float]:
    """Return the mean of the model's loss less the baseline's, with its standard error."""
    ours, theirs = (map(json.loads, file.read_text().splitlines()) for file in (model, baseline))
    differences = []
    for row, other in zip(ours, theirs, strict=True):
        if row["tokens"] != other["tokens"]:
            raise ValueError("The model and the baseline were scored on different targets.")
        differences.append(row["scores"]["loss"] - other["nats"] / other["tokens"])
    return {
        "eval/loss_difference": statistics.fmean(differences),
        "eval/loss_difference_stderr": statistics.stdev(differences) / len(differences) ** 0.5,
    }
