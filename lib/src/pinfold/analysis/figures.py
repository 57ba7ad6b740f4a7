"""The page's figures, as Plotly's JSON."""

import html
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pinfold.analysis.comparable import comparable_groups
from pinfold.analysis.curves import Curves
from pinfold.analysis.evaluations import finished_periods, require_comparable, require_one_ladder
from pinfold.analysis.overview import Stored, differing
from pinfold.analysis.scaling.law import Point, fit
from pinfold.analysis.tables import TableRow, rounded
from pinfold.project.ids.differences import facts, shown
from pinfold.spec.errors import InputError
from pinfold.store.documents import Document

_COLORS = ["#2a6fdb", "#e8710a", "#1a9850", "#c2185b", "#7b4fd0", "#00939c", "#8d6e00", "#607080"]
_MOST_SWEEPS = 4
_TITLES = {
    "train/reward": "Training reward",
    "eval/reward": "Held-out reward",
    "train/kl": "KL divergence from the first weights",
    "train/loss": "Training loss",
    "eval/loss": "Validation loss",
    "throughput/tokens_per_second": "Throughput",
}


def color(number: int) -> str:
    return _COLORS[number % len(_COLORS)]


def figures(runs: Sequence[Stored], curves: Sequence[Curves]) -> list[Document]:
    *losses, speed = (_over_steps(name, runs, curves) for name in _TITLES)
    rewards = [_reward_over_divergence(side, runs, curves) for side in ("train", "eval")]
    every = (*losses, *rewards, *_sweeps(runs), *_ladders(runs), speed)
    return [figure for figure in every if figure["data"]]


def _reward_over_divergence(
    side: str, runs: Sequence[Stored], curves: Sequence[Curves]
) -> Document:
    reward, divergence, traces = f"{side}/reward", f"{side}/kl", []
    for number, (run, run_curves) in enumerate(zip(runs, curves, strict=True)):
        if reward in run_curves and divergence in run_curves:
            steps, rewards = run_curves[reward]
            # A long run's two curves are thinned to different steps.
            x = np.interp(steps, run_curves[divergence][0], run_curves[divergence][1]).tolist()
            labels = [f"{run.name}, step {step}" for step in steps]
            mode = "lines+markers" if side == "eval" else "markers"
            traces.append(trace(run.name, x, rewards, number, labels, mode=mode, showlegend=False))
    return figure_of(f"{_TITLES[reward]} by KL divergence", traces, divergence, reward)


def _over_steps(metric: str, runs: Sequence[Stored], curves: Sequence[Curves]) -> Document:
    traces = []
    marks: dict[str, list[tuple[float, float, str]]] = {"resumed": [], "diverged": []}
    for number, (run, run_curves) in enumerate(zip(runs, curves, strict=True)):
        if metric not in run_curves:
            continue
        steps, values = run_curves[metric]
        mode = "lines+markers" if len(steps) < 30 else "lines"
        traces.append(trace(run.name, steps, values, number, mode=mode, showlegend=False))
        events = [("resumed", attempt.get("start_step")) for attempt in run.record["attempts"][1:]]
        events += [("diverged", run.status.step)] if run.status.state == "diverged" else []
        for what, step in events if metric == "train/loss" else ():
            if step:
                marks[what].append((step, float(np.interp(step, steps, values)), run.name))
    for (what, points), symbol in zip(marks.items(), ("diamond-open", "x"), strict=True):
        if points:
            x, y, names = zip(*points, strict=True)
            marker = {"symbol": symbol, "size": 11, "color": "#222", "line": {"width": 1.5}}
            traces.append(trace(what, x, y, 0, names, mode="markers", marker=marker))
    return figure_of(_TITLES[metric], traces, "step", metric.removeprefix("throughput/"))


def _sweeps(runs: Sequence[Stored]) -> Iterator[Document]:
    done = [r for r in runs if r.status.state == "done" and not r.record["spec"].get("rung")]
    done = [run for run in done if not run.record["spec"].get("rl")]  # Its loss measures nothing.
    for group in comparable_groups(done, lambda run: facts(run.record)):
        yield from _sweeps_among(group)


def _sweeps_among(done: Sequence[Stored]) -> Iterator[Document]:
    has_validation = any("eval/loss" in run.status.metrics for run in done)
    metric = "eval/loss" if has_validation else "train/loss"
    done = [run for run in done if run.status.metrics.get(metric) is not None]
    axes = _axes(done)
    for axis in axes[:_MOST_SWEEPS]:
        lines: dict[str, dict[Any, list[Stored]]] = {}
        is_number = all(type(run.settings.get(axis)) in (int, float) for run in done)
        for run in done:
            others = ", ".join(f"{a}={shown(run.settings.get(a))}" for a in axes if a != axis)
            value = run.settings[axis] if is_number else html.escape(shown(run.settings.get(axis)))
            lines.setdefault(others or "mean", {}).setdefault(value, []).append(run)
        traces = []
        for number, (label, seeds) in enumerate(lines.items()):
            x = sorted(seeds)
            losses = [[run.status.metrics[metric] or 0.0 for run in seeds[value]] for value in x]
            bars = {
                "array": [
                    statistics.stdev(per_seed) if len(per_seed) > 1 else None for per_seed in losses
                ]
            }
            means, mode = list(map(statistics.fmean, losses)), "lines" if is_number else "none"
            legend = 1 < len(lines) <= len(_COLORS)
            traces.append(
                trace(label, x, means, number, mode=mode, error_y=bars, showlegend=legend)
            )
            at, each = zip(*((value, run) for value in x for run in seeds[value]), strict=True)
            y, names = (
                [loss for per_seed in losses for loss in per_seed],
                [run.name for run in each],
            )
            traces.append(trace(label, at, y, number, names, mode="markers", showlegend=False))
        values = [run.settings[axis] for run in done] if is_number else [0]
        kind = (
            "log" if 0 < 4 * min(values) <= max(values) else "linear" if is_number else "category"
        )
        note = "A point for each run. Lines and bars are the mean and deviation over seeds."
        yield figure_of(f"Final loss by {axis}", traces, axis, metric, kind, note)


def _axes(runs: Sequence[Stored]) -> list[str]:
    """Return the swept settings. Of those that always change together, only the first is kept."""
    by_pattern: dict[tuple[int, ...], str] = {}
    for path in (path for path in differing(runs) if not path.endswith(".seed")):
        seen: dict[str, int] = {}
        pattern = tuple(seen.setdefault(repr(run.settings.get(path)), len(seen)) for run in runs)
        by_pattern.setdefault(pattern, path)
    return list(by_pattern.values())


def _ladders(runs: Sequence[Stored]) -> Iterator[Document]:
    ladders: dict[tuple[str, str], list[TableRow]] = {}
    known = {run.record["id"]: facts(run.record) for run in runs if run.record}
    for row in finished_periods(r.folder for r in runs if r.record.get("spec", {}).get("rung")):
        if row["loss"]:
            row["facts"] = known[row["id"]]
            ladders.setdefault((row["ladder"], row["scale"]), []).append(row)
    for (name, scale), rows in ladders.items():
        points = [Point(row["params"], row["tokens"], row["loss"]) for row in rows]
        try:
            # A store may hold a rung both before and after a change of its recipe.
            require_one_ladder(rows, "`pinfold fit --where {column}={value}`")
            require_comparable(rows, "loss")
            law = fit(points, resamples=0).law
            note = "loss = {:.4g} + {:.4g} / N^{alpha:.3f} + {:.4g} / D^{beta:.3f}"
            note = note.format(law.E, law.A, law.B, alpha=law.alpha, beta=law.beta)
        except InputError as error:
            law, note = None, str(error)
        traces = []
        for number, size in enumerate(sorted({point.params for point in points})):
            _, tokens, losses = zip(*(p for p in points if p.params == size), strict=True)
            traces.append(trace(rounded(size), tokens, losses, number, mode="markers"))
            if law:
                line = np.geomspace(min(tokens) / 1.5, max(tokens) * 1.5, 30)
                fitted, label = law.loss(size, line).tolist(), f"{rounded(size)}, fitted"
                traces.append(
                    trace(label, line.tolist(), fitted, number, mode="lines", showlegend=False)
                )
        yield figure_of(f"The ladder {name} ({scale})", traces, "tokens", "eval/loss", "log", note)


def trace(
    name: str,
    x: Sequence[Any],
    y: Sequence[float],
    number: int,
    labels: Sequence[str] = (),
    **more: Any,
) -> Document:
    """Return a Plotly trace. Users' text is escaped, because Plotly reads HTML tags in it."""
    return {
        "name": html.escape(name),
        "x": list(x),
        "y": list(y),
        "text": list(map(html.escape, labels)),
        "hovertemplate": ("%{text}" if labels else "%{fullData.name}")
        + "<br>%{x}: %{y}<extra></extra>",
        "line": {"color": color(number), "width": 1.4},
        "marker": {"color": color(number), "size": 6},
    } | more


def figure_of(
    title: str, traces: list[Document], x: str, y: str, x_kind: str = "linear", note: str = ""
) -> Document:
    axis = {"gridcolor": "#eceff3", "zeroline": False, "automargin": True}
    ticks = {"dtick": "D2", "tickformat": "~g"} if x_kind == "log" else {}
    layout = {
        "xaxis": axis | {"title": {"text": html.escape(x)}, "type": x_kind} | ticks,
        "yaxis": axis | {"title": {"text": html.escape(y)}},
        "margin": {"t": 28, "r": 8, "b": 44, "l": 56},
        "legend": {"orientation": "h", "y": -0.22},
        "hovermode": "closest",
        "showlegend": True,
    }
    return {"title": title, "note": note, "data": traces, "layout": layout}
