"""`pinfold doctor`, small, on the CPU."""

import json
import os
import sys
import venv

import numpy as np
import pytest

from pinfold.doctor import check, examination
from pinfold.spec.errors import PinfoldError
from support import ROOT
from support.launching import call
from support.repos import pinfold
from support.torch_environments import python_of

BARE = ROOT / "lib/src/pinfold/doctor"


def checks_in(folder):
    return {one["name"]: one for one in json.loads((folder / "doctor.json").read_text())["checks"]}


@pytest.mark.engine
@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_every_check_of_a_framework_passes(tmp_path, framework):
    python = python_of("exp46") if framework == "torch" else sys.executable
    call([python, BARE, "--only", f"{framework}.*"], tmp_path).expect(0)
    checks = {name.partition(".")[2]: one for name, one in checks_in(tmp_path).items()}
    assert {n: one["why"] for n, one in checks.items() if "why" in one} == {
        "float8_speed": "It needs a GPU."
    }
    assert checks["training"]["resumed_after_step"] in (10, 20, 30) and checks["bits"]["same_bits"]
    assert 0 < checks["speed"]["mfu"] < 1 and checks["collectives"]["devices"] == 2
    assert checks["float8"]["float8_output_error"] > 0.01


def test_a_python_with_nothing_installed_names_what_it_lacks(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    said = call([tmp_path / "bare/bin/python", BARE], tmp_path, {"PYTHONPATH": ""})
    checks = checks_in(tmp_path)
    assert list(checks) == list(examination.CHECKS) and said.code == 1
    assert (checks["torch.speed"]["why"], checks["jax.loss"]["why"]) == (
        "It needs torch.",
        "It needs jax.",
    )


def test_a_check_that_fails_or_crashes_leaves_the_others(tmp_path):
    (tmp_path / "torch.py").write_text("import os; os.abort()")
    (tmp_path / "jax.py").write_text("import jaxlib_of_another_name")
    (tmp_path / "file").touch()
    options = ["--only", "*.devices", "--only", "store", "--store", tmp_path / "file/runs"]
    said = pinfold(tmp_path, "doctor", *options, env={"PYTHONPATH": str(tmp_path)}, code=1)
    store, torch, jax = said.json["checks"]
    assert "Cannot write to the store" in store["why"] and "ended with code -6" in torch["why"]
    assert (jax["state"], jax["why"]) == ("not run", "It needs jaxlib_of_another_name.")
    assert pinfold(tmp_path, "doctor", "--only", "STORE").json["passed"]


def test_a_check_that_the_time_did_not_reach_is_no_pass(tmp_path):
    (tmp_path / "jax.py").write_text("import time; time.sleep(600)")
    options = ["--only", "store", "--only", "jax.devices", "--minutes", 0.05]
    said = pinfold(tmp_path, "doctor", *options, env={"PYTHONPATH": str(tmp_path)}, code=1).json
    assert said["checks"][-1]["state"] == "not run" and not said["passed"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "torch.sped"], "torch.speed"),
        (["--output", "no/such/file.json"], "another file"),
        (["--minutes", "0"], "above 0"),
        (["--cluster", ROOT / "shared/clusters/slurm.toml"], "is not an experiment"),
    ],
)
def test_bad_options_are_refused_before_any_check(tmp_path, options, message):
    assert message in pinfold(tmp_path, "doctor", *options, code=2).err
    assert not os.listdir(tmp_path)


def test_a_wrong_kernel_or_a_missing_gpu_fails(tmp_path):
    right = [np.ones(4), np.ones(4)]
    for wrong in (1.1, np.nan):
        with pytest.raises(PinfoldError, match="off the plain ones by 0, "):
            check.compared("kernel", [right[0], wrong * right[1]], right, "bfloat16")
    with pytest.raises(PinfoldError, match="should have a GPU, and torch finds a CPU"):
        check.require_platform(check.Setting("torch", tmp_path, None, "gpu"), "cpu")
