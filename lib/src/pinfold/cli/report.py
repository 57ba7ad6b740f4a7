"""Write a page on a store's runs that opens offline; or its table, or its loss curves.

The ending of --output picks the form: .html, .csv, .md, .png, .svg or .pdf.

examples:
  pinfold report experiments/exp108/runs
  pinfold report s3://bucket/runs --only 'wide-*' --output wide.csv
"""

import argparse

from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("stores", nargs="*", default=["runs"], metavar="STORE", help="default: runs")
    add("--only", action="append", metavar="GLOB", help="some runs, by name or id")
    add("--output", metavar="FILE", help="default: report.html")
    add("--cluster", metavar="NAME|FILE", help="take S3 settings from a profile")


def run(options: argparse.Namespace) -> Result:
    return Workspace.report_stores(
        options.stores, only=options.only or (), output=options.output, cluster=options.cluster
    )
