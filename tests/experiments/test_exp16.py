import shutil

import pytest

from pinfold.project.locks.lock import Lock
from support import ROOT
from support.launching import assert_same_but_for_rounding, on_this_harness, record, sets
from support.repos import pinfold
from support.torch_environments import run_checks_of

pytestmark = pytest.mark.engine
SMOKE = ["--scale", "smoke"]


@pytest.fixture(scope="module")
def exp16(tmp_path_factory):
    return on_this_harness("exp16", tmp_path_factory.mktemp("exp16") / "exp16")


def test_the_model_and_the_reader():
    assert " passed" in run_checks_of("exp16").expect(0).out


def test_the_torch_experiments_lock_different_versions_and_no_jax():
    locks = [Lock.read(ROOT / "experiments" / name).versions for name in ("exp16", "exp46")]
    assert locks[0]["torch"] != locks[1]["torch"] and not any("jax" in lock for lock in locks)


def test_the_published_runs_on_slurm_in_a_container(exp16):
    options = ["--scale", "full", "--devices", "1,8,16", "--cluster", "h100.toml", "--show"]
    runs = exp16("plan", *options).runs
    assert [run["parameters"] for run in runs[::3]] == [9_487_392, 93_363_744, 1_067_079_968]
    assert [run["steps"] for run in runs[:3]] == [14_022_700, 1_752_900, 876_500]
    assert all(run["fits"] and "store is private" in run["problems"][0] for run in runs)
    for run, nodes, gpus in zip(runs[:3], (1, 1, 2), (1, 8, 8), strict=True):
        files = run["submission"]["files"]
        assert f"--nodes={nodes}\n" in files["batch.sh"] and f"gpu:{gpus}\n" in files["batch.sh"]
        assert "apptainer exec" in files["task.sh"] and "NCCL_IB_HCA" in files["job.json"]
        assert f'"processes": {gpus}' in files["job.json"]


def test_dropout_is_the_same_on_two_processes_from_s3_and_when_reproduced(exp16, s3, tmp_path):
    local = exp16("prepare", *SMOKE).json["artifacts"][0]["path"]
    pinfold(exp16.folder, "stage", "--raw", local, s3)
    remote = {"data.train": s3, "data.validation": s3, "execution.loader_workers": 1}
    two = exp16(*SMOKE, "--devices", 2, *sets(remote), "--store", tmp_path / "two").run
    alone = ["--devices", 2, "--set", "execution.devices=1", "--microbatch", 1]
    exp16(*SMOKE, *alone, "--stop-at", 5, "--store", tmp_path / "one")
    one = exp16(*SMOKE, *alone, "--store", tmp_path / "one").run
    assert one["id"] == two["id"] and not one["exports"]
    assert_same_but_for_rounding(one["path"], two["path"])
    assert "no Hugging Face format" in exp16("export", *SMOKE, code=2).err
    shutil.rmtree(tmp_path / "one/artifacts")
    assert pinfold(tmp_path, "reproduce", one["path"]).json["verdict"] == "identical"


def test_a_benchmark_measures_each_device_count_anew(exp16):
    one, two = exp16("benchmark", *SMOKE, "--devices", "1,2", "--steps", 8).runs
    assert [run["hardware"]["devices"] for run in (one, two)] == [1, 2]
    assert two["scaling_efficiency"] == pytest.approx(
        two["samples_per_second"] / 2 / one["samples_per_second"]
    )
    assert two["allreduce_gb_per_second"] > 0 and "allreduce_gb_per_second" not in one
    for run in (one, two):
        assert 0 < run["data_wait_share"] < 1 and run["mfu"] > 0 and run["peak_memory_gib"] > 0.1
        assert run["loader_samples_per_second"] > 0
        assert record(run["path"])["spec"]["suffix"].startswith("benchmark-")
