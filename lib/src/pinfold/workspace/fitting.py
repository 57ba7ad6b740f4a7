"""The verb `fit`."""

import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pinfold.analysis.evaluations import finished_periods, require_comparable, require_one_ladder
from pinfold.analysis.ladders import left_out_text
from pinfold.analysis.plots import check_plot_file, plot_law
from pinfold.analysis.scaling.predictions import BudgetSplit, Interval, LeftOutSize, Prediction
from pinfold.analysis.tables import TableRow, rounded, table
from pinfold.inference.model import checkpoint_at
from pinfold.project.ids.differences import facts
from pinfold.spec.errors import InputError
from pinfold.store.credentials import credentials_problem
from pinfold.store.runs import Store
from pinfold.store.scores import ScoreIndex, evaluations_in
from pinfold.workspace.result import Result

if TYPE_CHECKING:
    from pinfold.analysis.scaling.law import Fit

_CHINCHILLA_RATIO = 20


@dataclass(frozen=True, kw_only=True, repr=False)
class ScalingFit(Result):
    """The law loss = E + A / N^alpha + B / D^beta, and what follows from it."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float
    varies: str = "points"
    """What the resamples behind each interval vary."""
    intervals: dict[str, Interval]
    points: int
    prediction: Prediction
    budget: BudgetSplit
    left_out: LeftOutSize
    plot: str | None


def fit(
    source: str,
    *,
    where: Sequence[str] = (),
    params: str = "params",
    tokens: str = "tokens",
    loss: str = "loss",
    predict: str | None = None,
    budget: str | None = None,
    plot: str | None = None,
) -> ScalingFit:
    """Fit a scaling law to a store's runs or to a CSV file, whose columns can be named."""
    from pinfold.analysis.scaling import law, rows  # Imported late: they load NumPy.

    check_plot_file(plot)
    size_text, _, length_text = (predict or "").partition(":")
    size, length, flops = (
        rows.count_of(text, flag) if text else None
        for text, flag in (
            (size_text, "--predict"),
            (length_text, "--predict"),
            (budget, "--budget"),
        )
    )
    stored = store_rows(source)
    chosen = rows.select(stored or rows.read_csv(source, [params, tokens, loss]), where, loss)
    if stored:
        require_one_ladder(chosen, "--where {column}={value}")
        require_comparable(chosen, loss)
    elif not any(condition.strip().lower().startswith("decayed") for condition in where):
        chosen = rows.after_decay(chosen)
    points = rows.points_in(chosen, {"params": params, "tokens": tokens, "loss": loss})
    fitted = law.fit(points)
    size = size or 10 * max(point.params for point in points)
    largest = law.FLOPS_PER_PARAMETER_AND_TOKEN * max(p.params * p.tokens for p in points)
    names = fitted.law._fields
    result = ScalingFit(
        **fitted.law._asdict(),
        intervals={name: fitted.interval(operator.attrgetter(name)) for name in names},
        points=len(points),
        prediction=_prediction(fitted, size, length or _CHINCHILLA_RATIO * size),
        budget=_split(fitted, flops or 10 * largest),
        left_out=law.leave_out_largest(points),
        plot=plot,
    )
    if plot:
        plot_law(plot, points, fitted.law)
    return dataclasses.replace(result, text=_text(result))


def store_rows(url: str) -> list[TableRow]:
    """Return a row for each finished period of a store's runs, or no rows if `url` is a file."""
    from pinfold.analysis.scaling.rows import PLACE

    if problem := credentials_problem(url):
        raise InputError(problem)
    store = Store.open(url)
    if not store.location.exists():
        raise InputError(f"There is no store or file at {url}. Check the path.")
    if url.startswith(("http://", "https://")) or not store.location.names():
        return []
    rows = finished_periods(map(store.run, store.run_ids()))
    if not rows:
        raise InputError(
            f"{url} has no run that was evaluated after a decay. Give a store, such as runs/."
        )
    records = {run_id: store.run(run_id).record() for run_id in {row["id"] for row in rows}}
    index = ScoreIndex(evaluations_in(store))
    for row in rows:
        record, checkpoint = records[row["id"]], checkpoint_at(row["checkpoint"] or "")
        # A period's checkpoint may be in the folder of a shorter run.
        owner = (
            (checkpoint[0], checkpoint[0].record())
            if checkpoint
            else (store.run(row["id"]), record)
        )
        row |= index.final(*owner, row["step"])
        row["facts"] = facts(record) | {"scored": index.measures(*owner, row["step"])}
        row[PLACE] = f"{row['name']}, step {row['step']}"
    return rows


def _prediction(fit: "Fit", params: float, tokens: float) -> Prediction:
    interval = fit.interval(lambda law: law.loss(params, tokens))
    return {
        "params": params,
        "tokens": tokens,
        "loss": fit.law.loss(params, tokens),
        "interval": interval,
    }


def _split(fit: "Fit", flops: float) -> BudgetSplit:
    from pinfold.analysis.scaling.law import FLOPS_PER_PARAMETER_AND_TOKEN

    params = float(fit.law.best_params(flops))
    prediction = _prediction(fit, params, flops / FLOPS_PER_PARAMETER_AND_TOKEN / params)
    return {
        "flops": flops,
        **prediction,
        "params_interval": fit.interval(lambda law: law.best_params(flops)),
    }


def _text(result: ScalingFit) -> str:
    def span(ends: Interval) -> str:
        return " to ".join("no bound" if end is None else f"{end:.4g}" for end in ends or ())

    def loss_at(prediction: Prediction) -> str:
        where = (
            f"{rounded(prediction['params'])} parameters on {rounded(prediction['tokens'])} tokens"
        )
        return f"{where}: loss {prediction['loss']:.4f} ({span(prediction['interval'])})"

    rows = [
        {" ": name, "fit": f"{getattr(result, name):.5g}", "95% of resamples": span(interval)}
        for name, interval in result.intervals.items()
    ]
    return "\n\n".join(
        [
            f"loss = E + A / N^alpha + B / D^beta, on {result.points:,} points\n{table(rows)}",
            f"{loss_at(result.prediction)}.\n"
            f"{result.budget['flops']:.3g} FLOPs go furthest with {loss_at(result.budget)}.",
            left_out_text(result.left_out),
            "Each range covers the scatter of these points about the law, and not whether the law "
            "holds beyond them.",
        ]
    )
