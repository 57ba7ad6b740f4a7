"""One small experiment's life in a monorepo: new, results, bump, bisect, and going on."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pinfold.project.pins.bump import _allowing
from pinfold.project.project import Project, pin_of
from support.launching import call, record, switch_to_numpy
from support.repos import commit, fresh_monorepo, git, pinfold, replace_in, uv

pytestmark = pytest.mark.system
PINFOLD = Path(sys.executable).with_name("pinfold")
SMOKE = ["run", "launch.py", "--scale", "smoke", "--json"]


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    root = fresh_monorepo(tmp_path_factory.mktemp("bump") / "repo")
    replace_in(
        root / "experiments/exp108/pyproject.toml",
        "[tool.uv]\n",
        "[tool.pinfold]\nfrozen = true\n[tool.uv]\n",
    )
    pinfold(root, "new", "experiments/small")
    # The runbooks bump an experiment that trains with Levanter.
    switch_to_numpy(root / "experiments/small")
    commit(root, "Add an experiment")
    return root


@pytest.fixture
def root(origin, tmp_path):
    git(origin, "clone", "-q", origin, tmp_path / "repo")
    return tmp_path / "repo"


def touch_lib(root, name):
    with (root / "lib/src/pinfold/engines/engine.py").open("a") as file:
        file.write(f"{name.upper()} = 1\n")
    return commit(root, name)


def test_a_bump_that_keeps_the_numbers_and_a_run_that_goes_on_after_it(root):
    small = root / "experiments/small"
    earlier = uv(small, *SMOKE, "--stop-at", "5").run
    new = touch_lib(root, "harmless")
    (bumped,) = pinfold(root, "bump", "--all").json["experiments"]
    assert (bumped["name"], bumped["moved"], bumped["new_pin"]["rev"]) == ("small", False, new)
    commit(root, "Bump")
    results = (small / "results/smoke.json").read_bytes()
    touch_lib(root, "harmless_again")
    assert "Next" not in call([PINFOLD, "bump", "small"], root).expect(0).out
    assert (small / "results/smoke.json").read_bytes() == results
    assert git(root, "diff", "--name-only") == "experiments/small/pyproject.toml"
    assert pinfold(root, "audit").json["findings"] == []
    assert pinfold(root, "bump", "small").json["experiments"][0]["changed"] is False

    status = uv(small, *SMOKE, "status").json
    assert (status["runs"][0]["state"], status["other_runs"][0]["id"]) == ("planned", earlier["id"])
    hint = uv(small, *SMOKE, "--stop-at", "1").err
    assert "the harness changed" in hint
    (flags,) = [line.split(": ")[1].split() for line in hint.splitlines() if "To go on" in line]
    continued = uv(small, *SMOKE, *flags).run
    assert record(continued["path"])["lineage"]["id"] == earlier["id"]
    (committed,) = json.loads((small / "results/smoke.json").read_text())["runs"]
    assert continued["weights_sha256"] == committed["weights_sha256"]

    replace_in(small / "launch.py", "[3e-3] if", "[3e-3, 3.03e-3][1:] if")
    replace_in(small / "results/smoke.json", "small-lr3e-3", "small-lr3.03e-3")
    (verdict,) = pinfold(root, "reproduce", "small", code=1).json["experiments"][0]["runs"]
    assert verdict["first_different_step"] == 2
    assert "optimizer.lr: 0.003 -> 0.00303" in verdict["other_differences"]

    touch_lib(root, "harmless_too")
    (bumped,) = pinfold(root, "bump", "small", code=1).json["experiments"]
    assert bumped["stale"] and not bumped["moved"] and not bumped["changed"]


def test_moved_numbers_are_bisected_and_change_nothing_unless_accepted(root):
    touch_lib(root, "before")
    replace_in(root / "lib/src/pinfold/data/batching/rows.py", "[seed, epoch]", "[seed, epoch + 1]")
    culprit = commit(root, "Shuffle differently")
    touch_lib(root, "after")
    (bumped,) = pinfold(root, "bump", "small", "--bisect", code=1).json["experiments"]
    assert bumped["culprit"] == f"{culprit} (Shuffle differently)"
    assert bumped["runs"][0]["first_different_step"] == 1
    assert git(root, "status", "--porcelain") == ""

    options = ["--to", culprit, "--package", "six==1.16.0", "--accept"]
    (bumped,) = pinfold(root, "bump", "small", *options).json["experiments"]
    assert (
        bumped["moved"]
        and bumped["packages"]["six"][1] == "1.16.0"
        and len(bumped["packages"]) == 1
    )
    assert Project.load(root / "experiments/small").pin == pin_of(root, culprit)
    assert pinfold(root, "audit").json["findings"] == []


def test_a_bump_that_fails_is_interrupted_or_is_refused_changes_nothing(root):
    (root / "lib/src/pinfold/engines/engine.py").write_text("raise RuntimeError('broken')")
    commit(root, "Break the engine")
    assert "is frozen" in pinfold(root, "bump", "exp108", code=2).err
    assert (
        "Did you mean 'numpy'?" in pinfold(root, "bump", "small", "--package", "nunpy", code=2).err
    )
    assert "cannot be met" in pinfold(root, "bump", "small", "--package", "numpy==0.1", code=2).err
    assert "broken" in pinfold(root, "bump", "small", "--accept", code=1).err

    command = [PINFOLD, "bump", "small", "--accept"]
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, text=True) as bumping:
        assert any(line.startswith("data.train") for line in bumping.stderr)
        bumping.send_signal(signal.SIGTERM)
        assert bumping.wait() == 130
    assert git(root, "status", "--porcelain") == ""
    assert git(root, "status", "--porcelain", "--ignored", "experiments") == ""


def test_a_bound_that_rules_out_the_wanted_version_is_replaced(tmp_path):
    text = '[project]\ndependencies = ["a[x]>=1,<2 ; os_name == \'posix\'", "b>=1,<9"]'
    (tmp_path / "pyproject.toml").write_text(text)
    rewritten = _allowing(Project.load(tmp_path), text, {"a": "3", "b": "3"})
    assert rewritten == text.replace(">=1,<2", "==3")
