"""A report on runs, as one HTML file that needs no network."""

import importlib.metadata
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jinja2

from pinfold.analysis.curves import Curves, curves_of
from pinfold.analysis.drawing import draw_graph
from pinfold.analysis.figures import color, figures
from pinfold.analysis.overview import Stored, overview
from pinfold.analysis.rollouts import first_and_last_rollouts
from pinfold.analysis.samples import samples_side_by_side
from pinfold.analysis.scores import (
    WHAT_VARIES,
    ScoredModel,
    compare_all,
    describe_scores,
    interval_text,
    notes_on,
    score_matrix,
)
from pinfold.analysis.search_figures import search_figures
from pinfold.analysis.summary import NodeSummary
from pinfold.analysis.tables import cell, short_path
from pinfold.store.damage import curve_faults, record_faults
from pinfold.store.documents import UnreadableError
from pinfold.store.runs import NodeFolder

_MOST_SAMPLES = 20
_READERS = 4
"""The number of reading threads, kept low because each holds a run's whole metrics file."""


def page(
    title: str,
    runs: Sequence[Stored],
    artifacts: Sequence[NodeFolder] = (),
    models: Sequence[ScoredModel] = (),
    growing: Sequence[NodeSummary] = (),
) -> str:
    notes = [f"{run.name}: {run.status.message}" for run in runs if run.status.message]

    def read(run: Stored) -> Curves:
        if not (record := run.status.record):
            return {}
        try:
            curves = curves_of(run)
        except UnreadableError as error:
            notes.append(str(error))
            return {}
        faults = record_faults(run.folder, record)
        notes.extend(map(str, faults or curve_faults(run.folder, record, thorough=False)))
        return curves

    with ThreadPoolExecutor(_READERS) as pool:
        curves = list(pool.map(read, runs))
    statuses = [folder.status() for folder in artifacts]
    headlines = {(s["model"], s["metric"]) for s in describe_scores(models) if s["is_headline"]}
    plotly = importlib.metadata.distribution("plotly").locate_file(
        "plotly/package_data/plotly.min.js"
    )
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
    )
    return templates.get_template("page.html").render(
        title=title,
        rows=overview(runs),
        notes=notes,
        graph=draw_graph([*(run.folder for run in runs), *artifacts]),
        artifacts=[(status.record, status) for status in statuses if status.record],
        scores=score_matrix(models),
        comparisons=[
            {**comparison, "interval": interval_text(comparison)}
            for comparison in compare_all(models)
            if (comparison["model"], comparison["metric"]) in headlines
        ],
        what_varies=WHAT_VARIES,
        score_notes=notes_on(models),
        samples=samples_side_by_side(models, _MOST_SAMPLES),
        rollouts=first_and_last_rollouts(runs, notes),
        growing=growing,
        figures=[*search_figures(growing), *figures(runs, curves)],
        runs=[run for run in runs if run.record],
        plotly=Path(str(plotly)).read_text("utf-8"),
        cell=cell,
        color=color,
        quoted_path=lambda run: shlex.quote(short_path(str(run.folder.location))),
    )
