"""`plan`, which says what `run` would do."""

import json

from pinfold.analysis.plots import check_plot_file, plot_schedules
from pinfold.cli.command import Result
from pinfold.cli.selection import Selection
from pinfold.graph.kind import job_kind_of
from pinfold.graph.scheduling.jobs import describe_submission
from pinfold.nodes.train.plan.plans import runs_among
from pinfold.spec.errors import InputError
from pinfold.store.documents import Document
from pinfold.workspace.forecast import forecast


def plan(selection: Selection) -> Result:
    options, site = selection.options, selection.site
    check_plot_file(options["plot"])
    plans, results = forecast(site, selection.graph(), bool(options["exact"]))
    known, shown = [plan.known for plan in plans.values()], []
    for one, described in zip(known, results.nodes, strict=True) if options["show"] else ():
        if one and one.node.has_job:
            job = job_kind_of(one.node).make_job(site, one, dry=True)
            described["submission"] = describe_submission(site, one, job)
            shown.append(show_submission(described["name"], described["submission"]))
    if options["plot"]:
        if not (runs := runs_among(filter(None, known))):
            raise InputError("--plot needs a run whose length is known. Run `prepare` first.")
        plot_schedules(options["plot"], [one.run for one in runs])
    return Result("\n\n".join([*shown, results.text]), results.to_dict())


def show_submission(name: str, submission: Document) -> str:
    settings = {key: value for key, value in submission.items() if key != "files"}
    parts = {"request": json.dumps(settings, indent=1), **submission["files"]}
    return "\n\n".join(f"==> {name}: {title} <==\n{text.rstrip()}" for title, text in parts.items())
