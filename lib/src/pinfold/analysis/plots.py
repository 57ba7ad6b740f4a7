"""Figures, as PNG, SVG or PDF files."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pinfold.analysis.tables import rounded
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError

SUFFIXES = (".png", ".svg", ".pdf")


def check_plot_file(file: str | None) -> None:
    if file is not None and Path(file).suffix.lower() not in SUFFIXES:
        raise InputError(f"--plot takes a file that ends in one of: {', '.join(SUFFIXES)}.")
    if file is not None and not Path(file).parent.is_dir():
        raise InputError(f"--plot: there is no folder {Path(file).parent}. Create it.")


def plot_schedules(file: str, runs: Sequence[Run]) -> None:
    with _axes(file, "tokens", "learning rate") as axes:
        for run in runs:
            last = run.train.total_steps
            around = {
                step + more for step in run.milestones for more in (0, 1) if step + more <= last
            }
            steps = sorted({1, last, *around, *(round(last ** (n / 500)) for n in range(500))})
            tokens = [step * run.train.tokens_per_step for step in steps]
            axes.plot(tokens, list(map(run.lr_at, steps)), label=run.label, linewidth=1)


def plot_losses(file: str, curves: Sequence[tuple[str, Mapping[str, list[list[float]]]]]) -> None:
    with _axes(file, "step", "loss", "linear") as axes:
        for number, (name, curve) in enumerate(curves):
            # Between two dollar signs, Matplotlib reads a formula.
            style = {"color": f"C{number}", "label": name.replace("$", r"\$")}
            axes.plot(*curve.get("train/loss", ([], [])), linewidth=0.8, alpha=0.7, **style)
            axes.plot(*curve.get("eval/loss", ([], [])), "o", color=style["color"], markersize=4)
        axes.set_title("Lines: training. Points: validation", fontsize="medium")


def plot_scores(file: str, scores: Sequence[Mapping[str, Any]]) -> None:
    """Plot a panel for each metric, with a row for each model."""
    panels = list(dict.fromkeys((score["metric"], score["measure"]) for score in scores))
    models = list(dict.fromkeys(score["model"] for score in scores))
    columns = min(3, len(panels))
    rows = -(-len(panels) // columns)
    with _figure(file, 1.5 + 2.8 * columns, 0.3 + rows * (0.8 + 0.25 * len(models))) as figure:
        for number, panel in enumerate(panels):
            axes = figure.add_subplot(rows, columns, number + 1, ylim=(len(models) - 0.5, -0.5))
            for score in scores:
                if (score["metric"], score["measure"]) != panel:
                    continue
                row = models.index(score["model"])
                axes.errorbar(score["value"], row, xerr=score["stderr"], fmt="o", color=f"C{row}")
            labels = models if number % columns == 0 else [""] * len(models)
            axes.set_yticks(range(len(models)), labels, parse_math=False)
            axes.set_title(panel[0].removeprefix("eval/"), fontsize="medium")
            axes.grid(alpha=0.2)
        figure.supxlabel("Bars: one standard error", fontsize="small")


def plot_law(file: str, points: Sequence[tuple[float, float, float]], law: Any) -> None:
    import numpy as np
    from matplotlib import colormaps

    sizes = sorted({params for params, _, _ in points})
    shown = sizes[:: -(-len(sizes) // 10)]
    with _axes(file, "tokens", "loss") as axes:
        for number, size in enumerate(sizes):
            _, tokens, losses = np.array([point for point in points if point[0] == size]).T
            color = colormaps["viridis"](0.9 * number / len(sizes))
            axes.scatter(tokens, losses, s=16, color=color, zorder=2)
            if size in shown:
                line = np.geomspace(tokens.min() / 1.5, tokens.max() * 1.5)
                axes.plot(line, law.loss(size, line), color=color, linewidth=1, label=rounded(size))
        axes.set_title("Measured losses, and the fitted law at each size", fontsize="medium")


@contextlib.contextmanager
def _axes(file: str, x: str, y: str, x_scale: str = "log") -> Iterator[Any]:
    with _figure(file, 7, 4.2) as figure:
        axes = figure.add_subplot(xlabel=x, ylabel=y, xscale=x_scale)
        axes.grid(alpha=0.2)
        yield axes
        figure.legend(loc="outside right center", fontsize="small", frameon=False)


@contextlib.contextmanager
def _figure(file: str, width: float, height: float) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    # So that the same figure gives the same file.
    with matplotlib.rc_context({"svg.hashsalt": "pinfold", "svg.fonttype": "none"}):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        figure.savefig(
            file, dpi=130, metadata={"Date": None} if file.lower().endswith(".svg") else None
        )
