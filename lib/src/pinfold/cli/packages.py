"""Keep a lab's own copy of the locked packages, so that nothing needs the index.

push   copies the locked wheels and the builder into STORE/packages/, once each by hash
pull   brings them into this checkout, where `uv run` finds them, and checks their hashes
check  lists the locked files that are neither on the index nor in the cache

Each exits 1 if a file is missing, after doing what it can for the rest.

examples:
  pinfold packages push exp108 --to /data/lab
  pinfold packages push --all --to s3://bucket/runs --platform linux-x86_64 --accelerator gpu
  pinfold packages pull exp108 --from /data/lab
  pinfold packages check --all --from /data/lab
"""

import argparse

from pinfold.project.packages.platforms import PLATFORMS
from pinfold.project.project import ACCELERATORS
from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=["push", "pull", "check"])
    add("experiments", nargs="*", metavar="EXP", help="a name or folder; default: this folder")
    add("--all", action="store_true", help="every experiment, frozen ones too")
    add("--to", "--from", dest="store", metavar="STORE", help="a folder, or s3://BUCKET/PREFIX")
    add("--cluster", metavar="NAME|FILE", help="take the store and S3 settings from a profile")
    add("--platform", type=str.lower, choices=list(PLATFORMS), help="default: this machine")
    add(
        "--accelerator",
        "--extra",
        action="append",
        type=str.lower,
        choices=["cpu", *ACCELERATORS],
        help="its packages too; repeatable; default: what this machine has, and for check, all",
    )


def run(options: argparse.Namespace) -> Result:
    return Workspace.packages(
        options.action,
        options.experiments,
        every=options.all,
        store=options.store,
        cluster=options.cluster,
        platform=options.platform,
        accelerators=options.accelerator or (),
    )
