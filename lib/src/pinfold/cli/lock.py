"""Write an experiment's requirements.lock, keeping the versions that it already has.

examples:
  pinfold lock exp108
  pinfold lock exp108 --upgrade-package jax
  pinfold lock --all --pin
  pinfold lock exp75 --manifest-only
"""

import argparse

from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("experiments", nargs="*", metavar="EXP", help="a name or folder; default: this folder")
    add("--all", action="store_true", help="every experiment that is not frozen")
    add("--pin", nargs="?", const="HEAD", metavar="COMMIT", help="move the pin; default: HEAD")
    add("--upgrade", action="store_true", help="take the newest version of every package")
    add("--upgrade-package", action="append", default=[], metavar="NAME", help="or of this one")
    add("--check", action="store_true", help="write nothing; exit 1 if a lock is out of date")
    add(
        "--manifest-only",
        action="store_true",
        help="keep the lock and the ids, and ask no index; also for a frozen experiment",
    )


def run(options: argparse.Namespace) -> Result:
    return Workspace.lock(
        options.experiments,
        every=options.all,
        pin=options.pin,
        upgrade=options.upgrade,
        upgrade_packages=options.upgrade_package,
        check=options.check,
        manifest_only=options.manifest_only,
    )
