"""`launch`: the command line of an experiment's `launch.py`."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, cast

from pinfold.cli.command import run_command
from pinfold.cli.options import Options
from pinfold.cli.sets import ranking_asked, samples_from, sets_from
from pinfold.spec.errors import InputError
from pinfold.spec.node import Node
from pinfold.spec.terminal import escape_controls
from pinfold.workspace.experiment import NoModelError, RestartError
from pinfold.workspace.result import Result
from pinfold.workspace.selection import Selection
from pinfold.workspace.workspace import Workspace

Runs = Callable[..., Iterable[Node] | Node]


def main(function: Runs, folder: Path, arguments: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if arguments is None else arguments

    def command() -> Result:
        options = Options(function, argv)
        workspace = Workspace(
            folder, store=options.store, cluster=options.cluster, **options.placement
        )
        selection = Selection(
            nodes=function(options.scale, **options.experiment),
            only=options.only,
            overrides=options.overrides,
            max_size=options.max_size,
            scale=options.scale,
            arguments=argv,
        )
        try:
            return call_verb(workspace, selection, options)
        except RestartError:
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])

    return run_command(command, argv)


def call_verb(workspace: Any, selection: Selection, options: Options) -> Result:
    """Call the workspace's method for the verb, with the options that were given."""
    verb, keywords = options.verb, options.of_verb
    if "detach" in keywords:
        keywords["wait"] = not keywords.pop("detach")
    if verb == "logs":
        verb, keywords = "read_logs", keywords | {"write": None if options.json else _print_log}
    elif verb == "status":
        keywords = {"rank_by": ranking_asked(options)}
    elif verb in ("evaluate", "sample"):
        return _on_models(workspace, selection, options)
    return cast(Result, getattr(workspace, verb)(selection, **keywords))


def _on_models(workspace: Workspace, selection: Selection, options: Options) -> Result:
    shared = {name: options[name] for name in ("step", "seq_len")}
    shared |= {"models": options["model"] or (), "all_steps": bool(options["all_steps"])}
    try:
        if options.verb == "sample":
            return workspace.sample(selection, samples_from(options), **shared)
        shared |= {name: options[name] for name in ("rows", "baseline", "plot")}
        rank_by = ranking_asked(options)
        return workspace.evaluate(selection, sets=sets_from(options), rank_by=rank_by, **shared)
    except NoModelError as error:
        if "model" not in options.experiment:
            raise
        raise InputError(
            f"{error} --model is this experiment's own option here: give --pinfold-model."
        ) from None


def _print_log(piece: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        # A progress bar redraws its line after a carriage return.
        print(escape_controls(re.sub(r"\r\n?", "\n", piece)), end="", flush=True)
