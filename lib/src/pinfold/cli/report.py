"""Write a page on a store's runs that opens offline; or its table, or its loss curves.

The ending of --output picks the form: .html, .csv, .md, .png, .svg or .pdf.

examples:
  pinfold report experiments/exp108/runs
  pinfold report s3://bucket/runs --only 'wide-*' --output wide.csv
"""

import argparse
import fnmatch
import os
from collections.abc import Sequence
from pathlib import Path

from pinfold.cli.frame import Result
from pinfold.cli.selection import Selection, distinct
from pinfold.dispatch.profiles import load_cluster
from pinfold.report import plots
from pinfold.report.overview import Stored, overview, read_runs, read_store
from pinfold.report.tables import as_csv, as_markdown, short_path
from pinfold.spec.errors import InputError, list_choices
from pinfold.store.credentials import credentials_problem
from pinfold.store.location import Location

_ENDINGS = (".html", ".csv", ".md", *plots.SUFFIXES)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("stores", nargs="*", default=["runs"], metavar="STORE", help="default: runs")
    add("--only", action="append", metavar="GLOB", help="some runs, by name or id")
    add("--output", metavar="FILE", help="default: report.html")
    add("--cluster", metavar="NAME|FILE", help="take S3 settings from a profile")


def run(options: argparse.Namespace) -> Result:
    file = _output(options.output)
    if options.cluster:
        load_cluster(options.cluster, Path.cwd())
    for problem in filter(None, map(credentials_problem, options.stores)):
        raise InputError(problem)
    runs = [one for store in dict.fromkeys(options.stores) for one in read_store(store)]
    for pattern in options.only or ():
        if not any(_matches(one, pattern) for one in runs):
            choices = list_choices(pattern, dict.fromkeys(one.name for one in runs[:50]))
            raise InputError(f"--only {pattern!r} matches no run. {choices}")
    runs = [one for one in runs if any(_matches(one, p) for p in options.only or ["*"])]
    return _write(file, ", ".join(options.stores), runs)


def launcher_verb(selection: Selection) -> Result:
    file, plans = _output(selection.options["output"]), distinct(selection.plans())
    if not (runs := read_runs(plan.folder for plan in plans)):
        raise InputError(
            "These runs have not started. Give the options that they were run with, or see the "
            "whole store with `uv run pinfold report`."
        )
    result = _write(file, selection.project.name, runs)
    return Result(result.text, result.data | {"runs": list(map(selection.describe, plans))})


def _matches(one: Stored, pattern: str) -> bool:
    return fnmatch.fnmatchcase(one.name, pattern) or pattern == one.folder.location.name


def _output(given: str | None) -> Path:
    file = Path(os.path.expanduser(given or "report.html"))
    if file.suffix.lower() not in _ENDINGS or file.is_dir():
        raise InputError(f"--output takes a file that ends in one of: {', '.join(_ENDINGS)}.")
    if not file.parent.is_dir():
        raise InputError(f"--output: there is no folder {file.parent}. Create it.")
    return file.absolute()


def _write(file: Path, title: str, runs: Sequence[Stored]) -> Result:
    from pinfold.report.curves import curves_of
    from pinfold.report.page import page

    ending, rows = file.suffix.lower(), overview(runs)
    if ending in plots.SUFFIXES:
        plots.plot_losses(str(file), [(one.name, curves_of(one)) for one in runs])
    else:
        table = as_csv if ending == ".csv" else as_markdown
        text = page(title, runs) if ending == ".html" else table(rows)
        Location.parse(file).write(text.encode(errors="replace"))
    return Result(f"Wrote {short_path(str(file))}.", {"output": str(file), "table": rows})
