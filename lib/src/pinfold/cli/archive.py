"""Write one tar file that trains with no network and no git history.

It holds the experiment, its harness, the wheels for this platform, its tokenizer and its local
data. The machine that unpacks it needs only uv and Python 3.12.

examples:
  pinfold archive exp75
  pinfold archive exp108 --output exp108-gpu.tar --extra gpu --max-data 2000
"""

import argparse
from pathlib import Path

from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("experiment", nargs="?", default=".", metavar="EXP")
    add("--output", type=Path, metavar="FILE", help="default: EXP.tar")
    add("--max-data", type=float, default=256, metavar="MIB", help="data to include; default: 256")
    add("--extra", default="", help="also the wheels of this extra, such as gpu")
    add("--packages", metavar="STORE", help="take wheels from this store's package cache first")


def run(options: argparse.Namespace) -> Result:
    return Workspace.archive(
        options.experiment,
        output=options.output,
        max_data_mib=options.max_data,
        extra=options.extra,
        packages=options.packages,
    )
