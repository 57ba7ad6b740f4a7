"""Report everything that could keep an experiment from reproducing. Exits 1 on any fault.

A comment `audit: allow` lets its line pass. To audit before each commit:
  git config core.hooksPath .githooks

examples:
  pinfold audit
  pinfold audit ~/my-experiments --json
"""

import argparse
from pathlib import Path

from pinfold.analysis.tables import printable
from pinfold.cli.command import Result
from pinfold.project.audit.audit import audit
from pinfold.project.project import discover


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: this one")


def run(options: argparse.Namespace) -> Result:
    root, folders = discover(options.folder)
    found, notes = audit(root, folders)
    findings = [vars(one) | {"file": one.file.relative_to(root).as_posix()} for one in found]
    lines = [printable("{file}:{line}: {rule}: {message} {fix}".format(**one)) for one in findings]
    count = {0: "No faults", 1: "1 fault"}.get(len(findings), f"{len(findings)} faults")
    closing = f"{count} in {len(folders)} experiment{'s' if len(folders) != 1 else ''}."
    data = {"experiments": [one.name for one in folders], "findings": findings, "notes": notes}
    return Result("\n".join([*lines, *notes, closing]), data, int(bool(findings)))
