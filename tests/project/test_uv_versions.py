"""A user's first steps, with the oldest uv that the README allows and with the newest."""

import os
import re
import sys

import pytest

from support import ROOT
from support.launching import call
from support.repos import git, pinfold, uv

pytestmark = pytest.mark.system
OLDEST = re.search(r"\[uv\]\S+ ([0-9.]+) or newer", (ROOT / "README.md").read_text())[1]
NEWEST = "0.14.0"


@pytest.mark.parametrize("version", [f"{OLDEST}.0", NEWEST])
def test_an_experiment_is_installed_planned_and_locked_the_same(monorepo, tmp_path, version):
    options = ["--python", sys.executable, "--target", tmp_path / "uv"]
    uv(tmp_path, "pip", "install", *options, f"uv=={version}")
    # The uv that started the tests has named itself in `UV`.
    programs = tmp_path / "uv/bin"
    env = {"PATH": f"{programs}:{os.environ['PATH']}", "UV": str(programs / "uv")}
    assert call(["uv", "--version"], tmp_path, env).out.split()[1] == version

    folder, plan = monorepo / "experiments/exp108", ["launch.py", "plan", "--json"]
    runs = uv(folder, "run", *plan, env=env).runs
    assert len(runs) == 3 and not any(run["dirty"] for run in runs)
    pinfold(monorepo, "lock", "exp108", env=env)
    assert git(monorepo, "status", "--porcelain") == ""
    assert [run["id"] for run in uv(folder, "run", *plan).runs] == [run["id"] for run in runs]
