"""Write a page on a store's runs that opens offline; or its table, or its loss curves.

The ending of --output picks the form: .html, .csv, .md, .png, .svg or .pdf. At the root of the
monorepo, with no store, the page is about the whole lab.

examples:
  pinfold report
  pinfold report experiments/exp108/runs
  pinfold report s3://bucket/runs --only 'wide-*' --output wide.csv
"""

import argparse
from pathlib import Path

from pinfold.project.project import monorepo_root
from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("stores", nargs="*", metavar="STORE", help="default: runs, or at the root the whole lab")
    add("--only", action="append", metavar="GLOB", help="some runs, by name or id")
    add("--output", metavar="FILE", help="default: report.html")
    add("--cluster", metavar="NAME|FILE", help="take S3 settings from a profile")


def run(options: argparse.Namespace) -> Result:
    is_at_root = monorepo_root(Path.cwd()) == Path.cwd() and not Path("runs").exists()
    if is_at_root and not (options.stores or options.only):
        return Workspace.report_lab(output=options.output, cluster=options.cluster)
    return Workspace.report_stores(
        options.stores or ["runs"],
        only=options.only or (),
        output=options.output,
        cluster=options.cluster,
    )
