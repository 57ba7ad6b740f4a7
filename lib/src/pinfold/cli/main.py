"""`pinfold VERB`: the commands that work across experiments."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from pinfold.cli import (
    archive,
    audit,
    bump,
    compare,
    completion,
    diff,
    doctor,
    fit,
    gc,
    history,
    listing,
    lock,
    new,
    packages,
    publish,
    report,
    reproduce,
    restore,
    run,
    stage,
    upload,
    verify,
)
from pinfold.cli.command import Parser, run_command
from pinfold.project.bytecode import keep_bytecode
from pinfold.project.project import experiment_folders, monorepo_root
from pinfold.workspace.result import Result

_COMMANDS = {
    "new": new,
    "list": listing,
    "run": run,
    "lock": lock,
    "audit": audit,
    "bump": bump,
    "reproduce": reproduce,
    "diff": diff,
    "history": history,
    "packages": packages,
    "archive": archive,
    "stage": stage,
    "publish": publish,
    "restore": restore,
    "upload": upload,
    "gc": gc,
    "verify": verify,
    "doctor": doctor,
    "fit": fit,
    "compare": compare,
    "report": report,
    "completion": completion,
}


def build_parser() -> Parser:
    parser = Parser(prog="pinfold", description="Work across pinfold's experiments.")
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").split("\n")[0]
        verb = verbs.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(verb)
        verb.add_argument("--json", action="store_true", help="print one JSON object")
        for action in verb._actions:
            if "EXP" in str(action.metavar) or action.metavar in ("A", "B"):
                completion.offering(action, _experiment_names, files=True)
    return parser


def _experiment_names() -> list[str]:
    root = monorepo_root(Path.cwd())
    return [folder.name for folder in experiment_folders(root)] if root else []


def main(arguments: Sequence[str] | None = None) -> int:
    keep_bytecode()
    argv = sys.argv[1:] if arguments is None else arguments

    def command() -> Result:
        parser = build_parser()
        completion.answer_shell(parser)
        options = parser.parse_args(argv)
        # Treat SIGTERM as Ctrl-C, so that scratch folders are removed and half-done changes undone.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        result: Result = _COMMANDS[options.verb].run(options)
        return result

    return run_command(command, argv)
