"""Upload a published model or data set to a Hugging Face repository, with a card.

The card has the result's lineage and scores. A new repository is private unless you pass --public.
The token is that of `hf auth login`, or HF_TOKEN.

examples:
  pinfold upload exp199/cooldown my-lab/cooldown
  pinfold upload exp199/corpus my-lab/corpus --public
"""

import argparse

from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="RESULT", help="a published result, as EXPERIMENT/NAME")
    add("repository", metavar="OWNER/REPOSITORY", help="it is created if it does not exist")
    add("--public", action="store_true", help="let anyone read it")
    add("--cluster", metavar="NAME|FILE", help="take S3 settings from a profile")


def run(options: argparse.Namespace) -> Result:
    return Workspace.upload(
        options.name, options.repository, public=options.public, cluster=options.cluster
    )
