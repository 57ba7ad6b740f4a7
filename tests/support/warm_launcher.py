"""Running a command line of pinfold's in a fork of a process that has imported the harness.

Most tests spend most of their time on that import. A command with a Python or a `PYTHONPATH` of its
own, and all that `Experiment.start` runs, still gets a new interpreter.
"""

import functools
import json
import os
import sys
import tempfile
from pathlib import Path

from pinfold.processes.starting import Child, ForkServer, Program, channel_with

_PROGRAM = """
import importlib, json, os, runpy, sys
from pinfold.processes.serving import serve_if_asked, take_channel


def warm_up(channel):
    for verb in vars(importlib.import_module('pinfold.workspace.workspace').Workspace):
        getattr(sys.modules['pinfold.workspace.workspace'].Workspace, verb)
    import numpy, pinfold.cli.launcher, pinfold.cli.main, pinfold.objectives.lm.objective

    pinfold.project.pins.harness.describe()
    pinfold.spec.base.Spec.read_all_field_types()


serve_if_asked(warm_up)
with open(take_channel()) as channel:
    sys.argv = json.load(channel)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
sys.orig_argv = [sys.executable, *sys.argv]
sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_PINFOLD = str(Path(sys.executable).with_name("pinfold"))


def script_of(command, variables):
    """The script and its arguments, if a fork can stand in for this command."""
    is_usual = all(
        variables.get(name) == os.environ.get(name)
        for name in {*variables, *os.environ}
        if name.startswith(("PYTHON", "LC_", "LANG", "TZ", "HF_"))
    )
    if sys.platform != "linux" or not is_usual:
        return None
    if command[0] == sys.executable and command[1].endswith("launch.py"):
        return command[1:]
    return command if command[0] == _PINFOLD else None


@functools.cache
def _server(python_path):
    return ForkServer.start(Program(["-c", _PROGRAM], dict(os.environ)), b"")


def run_script(arguments, folder, variables, seconds):
    """Returns the exit code, the output and the errors."""
    with (
        tempfile.TemporaryFile("a+") as out,
        tempfile.TemporaryFile("a+") as err,
        channel_with(json.dumps(arguments).encode()) as channel,
    ):
        program, server = Program(["-c", _PROGRAM], variables), _server(variables.get("PYTHONPATH"))
        child = Child(program, channel.fileno(), (out.fileno(), err.fileno()), str(folder), server)
        try:
            code = child.wait(seconds)
        finally:
            child.close()
        assert code is not None, f"{arguments} did not end"
        return code, *(file.seek(0) or file.read() for file in (out, err))
