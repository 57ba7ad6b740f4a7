"""Give a finished node a name, by which other experiments can read it.

It writes experiments/EXP/published/NAME.json. Any further option goes to the experiment's launcher,
so give those that you launched with.

examples:
  pinfold publish exp199 cooldown
  pinfold publish exp199 best-wide --as base --scale full --cluster coreweave
"""

import argparse

from pinfold.cli.command import Parser
from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("experiment", metavar="EXP", help="a name or folder")
    parser.add_argument("node", metavar="NODE", help="the name of a run, an artifact or a best")
    _add_options(parser)
    text = "the launcher's options, such as --scale"
    parser.add_argument("rest", nargs=argparse.REMAINDER, metavar="OPTION", help=text)


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--as", dest="name", metavar="NAME", help="default: the node's name")
    parser.add_argument("--store", metavar="URL", help="the store that has the node")
    parser.add_argument("--cluster", metavar="NAME|FILE", help="the profile that it ran with")


def run(options: argparse.Namespace) -> Result:
    # Our own options may stand among the launcher's.
    _add_options(parser := Parser(prog="pinfold publish", description=__doc__))
    parser.add_argument("--json", action="store_true")
    options, arguments = parser.parse_known_args(options.rest, options)
    return Workspace.publish(
        options.experiment,
        options.node,
        name=options.name,
        store=options.store,
        cluster=options.cluster,
        arguments=arguments,
    )
