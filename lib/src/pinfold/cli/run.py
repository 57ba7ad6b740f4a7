"""Run any experiment ever committed, in its own environment, through today's back ends.

EXP is a name or a folder. One that has been deleted is taken from history, as is EXP@COMMIT. The
launcher's verbs and options follow it. On a cluster, each run is a job on one node, in which the
experiment's own launcher trains it, so it has the id that it has here.

examples:
  pinfold run exp75 --scale smoke
  pinfold run exp75 --scale full --cluster slurm --detach
  pinfold run exp75 status --scale full --cluster slurm
  pinfold run exp108@87d10e0 plan
"""

import argparse
import os
from collections.abc import Sequence
from typing import NoReturn

from pinfold.cli.command import Parser
from pinfold.cli.launcher import call_verb
from pinfold.cli.options import Options
from pinfold.cli.verbs import VERBS
from pinfold.spec.errors import InputError
from pinfold.workspace.pinned_workspace import PinnedWorkspace
from pinfold.workspace.result import Result
from pinfold.workspace.selection import Selection
from pinfold.workspace.workspace import Workspace

_PLACING = "cluster store nodes accelerator priority region max-runs stagger"
_WITH_A_VALUE = f"{_PLACING} only after stop-at from-step rank attempt"
_SWITCHES = "json detach force show job follow"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("experiment", metavar="EXP")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="as for its launch.py")


def run(options: argparse.Namespace) -> Result:
    words = [*options.arguments, *(["--json"] if options.json else [])]
    verb, harness_options, experiment_options = _split(words)
    is_sent = verb in ("run", "plan", "status", "logs", "stop") and not {"-h", "--help"} & {*words}
    placing = [word for word in harness_options if word[2:].partition("=")[0] in _PLACING.split()]
    parsed = Options(lambda scale: [], [verb, *harness_options] if is_sent else placing)
    workspace = Workspace.pinned(
        options.experiment,
        experiment_options,
        store=parsed.store,
        cluster=parsed.cluster,
        **parsed.placement,
    )
    store = f"--store={workspace.context.store.location}"
    if not workspace.context.cluster.has_queue:
        _hand_over(workspace, parsed.verb, [*words, store])
    if verb in ("benchmark", "tune"):
        raise InputError(f"`pinfold run` does not send `{verb}` to a cluster. Use its launch.py.")
    if not is_sent:
        unplaced = (word for word in harness_options if word not in placing)
        _hand_over(workspace, parsed.verb, [verb, *experiment_options, *unplaced, store])
    return call_verb(workspace, Selection(nodes=(), only=parsed.only), parsed)


def _split(arguments: Sequence[str]) -> tuple[str, list[str], list[str]]:
    """Split arguments into the verb, the options on where and how to run, and the rest.

    Each option on where and how becomes one word. The rest say what to run.
    """
    parser = Parser(prog="pinfold run", add_help=False)
    for name in _WITH_A_VALUE.split():
        parser.add_argument(f"--{name}", dest=name, action="append", default=[])
    for name in _SWITCHES.split():
        parser.add_argument(f"--{name}", action="store_true")
    known, rest = parser.parse_known_args(arguments)
    harness_options = [
        f"--{name}={value}" for name in _WITH_A_VALUE.split() for value in vars(known)[name]
    ]
    harness_options += [f"--{name}" for name in _SWITCHES.split() if vars(known)[name]]
    for at, word in enumerate(rest):
        is_a_value = at > 0 and rest[at - 1].startswith("--") and "=" not in rest[at - 1]
        if word in VERBS and not is_a_value:
            return word, harness_options, rest[:at] + rest[at + 1 :]
    if unclear := min(VERBS.keys() & rest, default=None):
        # The word follows one of the experiment's options, which may or may not take a value.
        raise InputError(
            f"{unclear!r} may be the verb or a value. Put the verb first, or write --X={unclear}."
        )
    return "run", harness_options, rest


def _hand_over(workspace: PinnedWorkspace, verb: str, arguments: list[str]) -> NoReturn:
    python = os.fspath(workspace.python(verb))
    os.execv(
        python, [python, os.fspath(workspace.context.project.folder / "launch.py"), *arguments]
    )
