"""The predictors side by side, in `precision.png`."""

import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure
from precision import RANGES


def compare(out: Path, **predictors: Path) -> dict[str, float]:
    """Returns each one's R-precision over all ranges."""
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    found: dict[str, float] = {}
    axes, width = figure.add_subplot(ylabel="R-precision"), 0.8 / len(predictors)
    for number, (name, folder) in enumerate(sorted(predictors.items())):
        rows = list(map(json.loads, (folder / "chains.jsonl").read_text().splitlines()))
        for place, scope in enumerate(RANGES):
            values = [row[key] for row in rows if (key := f"{scope}/r_precision") in row]
            if not values:
                continue
            at, mean = place - 0.4 + (number + 0.5) * width, statistics.fmean(values)
            label = name if scope == "all" else None
            axes.bar(at, mean, width, color=f"C{number}", label=label)
            axes.plot([at] * len(values), values, "k.", markersize=3)
            axes.text(at, max(values) + 0.02, f"{mean:.3f}", ha="center", fontsize="x-small")
            found |= {name: mean} if label else {}
    axes.set_xticks(range(len(RANGES)), list(RANGES))
    axes.set_title("Bars: means. Points: chains", fontsize="medium")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(out / "precision.png", dpi=130)
    return found
