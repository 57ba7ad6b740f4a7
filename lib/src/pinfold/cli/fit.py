"""Fit loss = E + A / N^alpha + B / D^beta to a store's runs, or to a CSV file.

A store gives a point wherever a run's schedule has decayed, with N its non-embedding parameters.
A CSV file needs the columns params, tokens and loss.

examples:
  pinfold fit experiments/exp494/runs --predict 1M --budget 1e15 --plot fit.png
  pinfold fit runs.csv --loss c4_val_loss --where dataset=rpj --where 'params<1B'
"""

import argparse
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pinfold.analysis.evaluations import finished_periods, require_comparable, require_one_ladder
from pinfold.analysis.ladders import left_out_text
from pinfold.analysis.plots import check_plot_file, plot_law
from pinfold.analysis.tables import rounded, table
from pinfold.cli.command import Result
from pinfold.inference.model import checkpoint_at
from pinfold.project.ids.differences import facts
from pinfold.spec.errors import InputError
from pinfold.store.credentials import credentials_problem
from pinfold.store.documents import Document
from pinfold.store.runs import Store
from pinfold.store.scores import ScoreIndex, evaluations_in

if TYPE_CHECKING:
    from pinfold.analysis.scaling.law import Fit

_CHINCHILLA_RATIO = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="STORE|CSV")
    add("--where", action="append", default=[], metavar="COLUMN=VALUE", help="or != < <= > >=")
    for name in ("params", "tokens", "loss"):
        add(f"--{name}", default=name, metavar="COLUMN", help=f"default: {name}")
    add("--predict", metavar="SIZE[:TOKENS]", help="default: ten times the largest, 20 tokens each")
    add("--budget", metavar="FLOPS", help="to split; default: ten times the largest point's")
    add("--plot", metavar="FILE", help="draw the points and the law: .png, .svg or .pdf")


def run(options: argparse.Namespace) -> Result:
    from pinfold.analysis.scaling import law, rows

    check_plot_file(options.plot)
    size, _, length = (options.predict or "").partition(":")
    params, tokens, flops = (
        rows.count_of(text, flag) if text else None
        for text, flag in ((size, "--predict"), (length, "--predict"), (options.budget, "--budget"))
    )
    columns = [options.params, options.tokens, options.loss]
    stored = store_rows(options.source)
    chosen = rows.select(
        stored or rows.read_csv(options.source, columns), options.where, options.loss
    )
    if stored:
        require_one_ladder(chosen, "--where {column}={value}")
        require_comparable(chosen, options.loss)
    elif not any(one.strip().lower().startswith("decayed") for one in options.where):
        chosen = rows.after_decay(chosen)
    points = rows.points_in(chosen, vars(options))
    fit = law.fit(points)
    params = params or 10 * max(point.params for point in points)
    largest = law.FLOPS_PER_PARAMETER_AND_TOKEN * max(p.params * p.tokens for p in points)
    data = {
        **fit.law._asdict(),
        "varies": "points",
        "intervals": {name: fit.interval(operator.attrgetter(name)) for name in fit.law._fields},
        "points": len(points),
        "prediction": _prediction(fit, params, tokens or _CHINCHILLA_RATIO * params),
        "budget": _split(fit, flops or 10 * largest),
        "left_out": law.leave_out_largest(points),
        "plot": options.plot,
    }
    if options.plot:
        plot_law(options.plot, points, fit.law)
    return Result(_text(data, fit.law._fields), data)


def store_rows(url: str) -> list[Document]:
    """Nothing if this is a file."""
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
    records = {one: store.run(one).record() for one in {row["id"] for row in rows}}
    index = ScoreIndex(evaluations_in(store))
    for row in rows:
        record, kept = records[row["id"]], checkpoint_at(row["checkpoint"] or "")
        # A period's checkpoint may be in the folder of a shorter run.
        at = (kept[0], kept[0].record()) if kept else (store.run(row["id"]), record)
        row |= index.final(*at, row["step"])
        row["facts"] = facts(record) | {"scored": index.measures(*at, row["step"])}
        row[PLACE] = f"{row['name']}, step {row['step']}"
    return rows


def _prediction(fit: "Fit", params: float, tokens: float) -> Document:
    interval = fit.interval(lambda law: law.loss(params, tokens))
    return {
        "params": params,
        "tokens": tokens,
        "loss": fit.law.loss(params, tokens),
        "interval": interval,
    }


def _split(fit: "Fit", flops: float) -> Document:
    from pinfold.analysis.scaling.law import FLOPS_PER_PARAMETER_AND_TOKEN

    params = float(fit.law.best_params(flops))
    found = _prediction(fit, params, flops / FLOPS_PER_PARAMETER_AND_TOKEN / params)
    return {
        "flops": flops,
        **found,
        "params_interval": fit.interval(lambda law: law.best_params(flops)),
    }


def _text(data: Document, names: Sequence[str]) -> str:
    def span(ends: Sequence[float | None]) -> str:
        return " to ".join("no bound" if end is None else f"{end:.4g}" for end in ends)

    def loss_at(found: Document) -> str:
        where = f"{rounded(found['params'])} parameters on {rounded(found['tokens'])} tokens"
        return f"{where}: loss {found['loss']:.4f} ({span(found['interval'])})"

    rows = [
        {" ": name, "fit": f"{data[name]:.5g}", "95% of resamples": span(data["intervals"][name])}
        for name in names
    ]
    return "\n\n".join(
        [
            f"loss = E + A / N^alpha + B / D^beta, on {data['points']:,} points\n{table(rows)}",
            f"{loss_at(data['prediction'])}.\n"
            f"{data['budget']['flops']:.3g} FLOPs go furthest with {loss_at(data['budget'])}.",
            left_out_text(data["left_out"]),
            "Each range covers the scatter of these points about the law, and not whether the law "
            "holds beyond them.",
        ]
    )
