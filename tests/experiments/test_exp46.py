import math
from pathlib import Path

import pytest

from support.launching import call, curve, on_this_harness
from support.torch_environments import run_checks_of

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def exp46(tmp_path_factory):
    return on_this_harness("exp46", tmp_path_factory.mktemp("exp46") / "exp46")


def test_the_quantizers_and_the_layer():
    assert " passed" in run_checks_of("exp46").expect(0).out


def test_the_published_runs(exp46):
    runs = exp46("plan", "--scale", "full", "--cluster", _modal(), "--show").runs
    assert [run["parameters"] for run in runs] == [373_870_592] * 3 + [1_364_300_800] * 3
    assert [run["spec"]["torch"]["options"]["rule"] for run in runs] == [
        None,
        "static_6",
        "mse",
    ] * 2
    for run in runs:
        assert (run["steps"], run["fits"], run["submission"]["gpu"]) == (95_367, True, "B200:8")
        assert int(run["steps"] * run["spec"]["schedule"]["decay"]) == 14_305


def test_a_token_budget_counts_accumulation(exp46):
    options = ["--sample", "10BT", "--cluster", _modal(), "--only", "340M-fp4", "--microbatch", 4]
    assert exp46("plan", "--scale", "full", *options).run["steps"] == 9_536
    doubled = exp46("plan", "--scale", "full", *options, "--set", "train.batch_size=256").run
    assert doubled["steps"] == 4_768 and doubled["tokens"] <= 10**10


def _modal():
    return Path(__file__).parents[2] / "shared/clusters/modal.toml"


def test_a_quantized_run_resumes_to_the_same_bits_and_reports_its_error(exp46, tmp_path):
    options = ["--scale", "smoke", "--only", "*fouroversix"]
    unbroken = exp46(*options, "--store", tmp_path).run
    exp46(*options, "--stop-at", 3)
    table = exp46.text(*options).out
    run = exp46("status", *options).run
    assert run["weights_sha256"] == unbroken["weights_sha256"] and "gap to bf16" in table
    assert curve(run["path"])[0]["train/loss"] == pytest.approx(math.log(512), abs=0.05)
    assert 0.006 < run["final"]["eval/input_error"] < run["final"]["eval/weight_error"] < 0.015
    assert call([exp46.python, "-c", "import jax"], "/").code == 1
