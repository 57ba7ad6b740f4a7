"""Help and completion."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from pinfold.cli.main import build_parser
from pinfold.cli.options import Options
from pinfold.cli.verbs import VERB_OPTIONS, VERBS
from support import ROOT
from support.launching import call

TOOL_VERBS = build_parser()._subparsers._group_actions[0].choices
# Stands in for uv, whose part is only to pick the environment.
FAKE_UV = f"""#!/bin/sh
shift 3
[ "$1" = launch.py ] && exec {sys.executable} "$@"
exec "$@"
"""


def runs(scale):
    return []


@pytest.mark.parametrize("verb", VERBS)
def test_a_launcher_verbs_help_has_its_own_options_and_examples_that_parse(verb, capsys):
    with pytest.raises(SystemExit, match="0"):
        Options(runs, [verb, "--help"])
    text = capsys.readouterr().out
    listed = {flag.replace("-", "_") for flag in re.findall(r"(?m)^  --([\w-]+)", text)}
    own = {name for name, option in VERB_OPTIONS.items() if verb in option.verbs.split()}
    assert listed & VERB_OPTIONS.keys() == own
    examples = re.findall(r"(?m)^  uv run launch.py (.*)", text)
    assert {Options(runs, shlex.split(example)).verb for example in examples} == {verb}


@pytest.mark.parametrize("verb", TOOL_VERBS)
def test_a_pinfold_verbs_help_has_examples_that_parse(verb):
    examples = re.findall(r"(?m)^  pinfold (.*?)(?: > .*)?$", TOOL_VERBS[verb].format_help())
    assert {build_parser().parse_args(shlex.split(one)).verb for one in examples} == {verb}


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("uv run launch.py st", "status stop"),
        ("uv run --extra gpu launch.py plan --scale s", "smoke"),
        ("uv run launch.py --set optimizer.l", "optimizer.lr="),
        ("uv run launch.py --de", "--detach --deep"),
        ("uv run pinfold re", "reproduce restore report"),
        ("pinfold bump exp10", "exp108"),
        ("uv sy", "uv's own"),
    ],
)
def test_bash_completes(experiment, tmp_path, line, offered):
    (tmp_path / "uv").write_text(FAKE_UV)
    (tmp_path / "uv").chmod(0o755)
    script = f"""
        PATH={tmp_path}:{Path(sys.executable).parent}:$PATH
        _uv() {{ COMPREPLY=("uv's own"); }}
        eval "$(pinfold completion)"
        COMP_LINE=$1 COMP_POINT=${{#1}} && _pinfold_complete; echo "${{COMPREPLY[@]}}"
    """
    folder = experiment.folder if "launch.py" in line else ROOT
    assert call(["bash", "-c", script, "-", line], folder).expect(0).out.split() == offered.split()
    assert not (experiment.folder / "runs").exists()
