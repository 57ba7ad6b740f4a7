"""Prove this machine's or a cluster's accelerators, and time them, in under ten minutes.

It checks the devices, the collectives, the store and each kernel; trains, kills, resumes and
exports a small model; and times exp108's width and length. It writes one JSON file, and exits 1 if
a check fails. With --cluster, run it in the experiment whose packages the nodes are to install.

examples:
  pinfold doctor
  pinfold doctor --only 'torch.*' --output h100.json
  pinfold doctor --cluster slurm
"""

import argparse

from pinfold.doctor import examination
from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    examination.add_arguments(parser)
    parser.add_argument("--cluster", default="local", metavar="NAME", help="a profile, or its file")


def run(options: argparse.Namespace) -> Result:
    return Workspace.doctor(
        only=options.only,
        cluster=options.cluster,
        store=options.store,
        minutes=options.minutes,
        output=options.output,
    )
