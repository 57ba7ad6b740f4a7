"""What a run meets on its first day: stalls, short notices, and an export on another node."""

import os
import signal
import time
from pathlib import Path

import pytest

from pinfold.backends.local.backend import ThisMachine
from pinfold.nodes.train.plan.overlap import can_overlap_export
from pinfold.nodes.train.plan.placement import run_placement
from pinfold.nodes.train.spec.job import RunJob
from pinfold.spec.job import Placement
from pinfold.worker.leader import without_progress
from support.launching import (
    LEVANTER,
    TORCH,
    curve,
    finish,
    on_every_engine,
    record,
    sets,
    steps_logged,
    wait_for,
)

IMPATIENT = sets({"execution.stall_minutes": 0.05})
# Steps 4 and 6 have the loop catch up, so it is held while it watches step 8.
HELD = 7


@pytest.mark.parametrize(
    ("framework", "nodes"),
    [
        ("numpy", 1),
        ("numpy", 2),
        pytest.param("levanter", 2, marks=LEVANTER.marks),
        pytest.param("torch", 2, marks=TORCH.marks),
    ],
)
def test_a_stalled_run_shows_its_stacks_and_goes_on_from_its_checkpoint(
    experiment, trained_once, framework, hooks, nodes
):
    is_torch = framework == "torch"
    spread = sets({"execution.devices": nodes}) if is_torch else ["--nodes", nodes]
    path, unbroken = experiment.path(), trained_once(framework, *spread).outcome.run
    hooks.hold(HELD)
    launcher = experiment.start(*IMPATIENT, *spread, env=hooks.env)
    hooks.await_held()
    hooks.hold(1)
    wait_for(lambda: len(record(path)["attempts"]) == 2, pause=0.05)
    status = experiment("status").run
    hooks.release()
    assert status["state"] == "running"
    assert "restarted. At step 8, its step had not ended" in status["message"]
    run = finish(launcher).run
    assert (run["weights_sha256"], curve(path)) == (
        unbroken["weights_sha256"],
        curve(unbroken["path"]),
    )
    stalled, last = record(path)["attempts"]
    assert (stalled["interrupted_by"], last["start_step"], run["message"]) == ("stall", 6, None)
    for rank in range(nodes):
        assert "in _take_steps" in (path / f"logs/attempt-1-rank-{rank}.log").read_text()


def test_a_guarded_run_starts_again_under_a_new_guard(experiment, hooks):
    (experiment.folder / "mine.py").write_text("def flat(step, steps):\n    return 1\n")
    own = ["--set", "schedule.function=mine:flat"]
    path = experiment.path(*own)
    hooks.hold(HELD)
    launcher = experiment.start(*IMPATIENT, *own, env=hooks.env)
    hooks.await_held()
    wait_for(lambda: len(record(path)["attempts"]) == 2, seconds=60, pause=0.05)
    hooks.release()
    assert finish(launcher).run["state"] == "done" and record(path)["guard"]["denied"] == []


def test_a_run_that_always_stalls_fails(experiment, hooks):
    hooks.hold(3)
    rarely = sets({"checkpoints.every": 9, "execution.stall_minutes": 0.01})
    run = experiment(*rarely, env=hooks.env, code=1).run
    assert "stalled 3 times with no new checkpoint" in run["message"]


@on_every_engine
def test_a_notice_too_short_to_save_in_loses_only_the_steps_since_the_last_checkpoint(
    experiment, finished, hooks
):
    path = experiment.path()
    hooks.hold(HELD)
    launcher = experiment.start(env=hooks.holding_at("step-8.partial"))
    hooks.await_held()
    os.kill(worker := record(path)["attempts"][-1]["pid"], signal.SIGTERM)
    (hooks.folder / "held").unlink()
    hooks.release()
    hooks.await_held()
    os.kill(worker, signal.SIGKILL)
    finish(launcher, code=1)
    assert experiment().run["weights_sha256"] == finished.outcome.run["weights_sha256"]
    assert record(path)["attempts"][-1]["start_step"] == 6


@pytest.mark.parametrize(
    ("starts", "reached", "counted"),
    [
        ([0, 3, 6], 9, 0),
        ([0, 3, 3], 3, 2),
        ([0, None, 3], 3, 2),
        ([None, 0], 0, 2),
        ([0, None], 3, 1),
    ],
)
def test_only_attempts_since_the_last_new_checkpoint_use_up_retries(starts, reached, counted):
    attempts = [{} if step is None else {"start_step": step} for step in starts]
    assert len(without_progress(attempts, reached)) == counted


@on_every_engine
def test_an_export_as_a_job_of_its_own_has_the_same_bytes(experiment, finished, framework):
    spread = ["--nodes", 2] if framework == "numpy" else []
    runs = [experiment(*sets({"checkpoints.export_on": "cpu"}), *spread).run, finished.outcome.run]
    files = [Path(run["path"], "hf/model.safetensors").read_bytes() for run in runs]
    assert files[0] == files[1] and runs[0]["id"] == runs[1]["id"]
    logs = {
        file.name: "Exported" in file.read_text()
        for file in Path(runs[0]["path"], "logs").iterdir()
    }
    assert [name for name in logs if logs[name]] == ["export-rank-0.log"]
    assert len(record(runs[0]["path"])["attempts"]) == 1


def test_that_job_asks_for_one_node_and_no_accelerator(run):
    from pinfold.backends.slurm.profile import SlurmCluster
    from pinfold.nodes.train.plan.jobs import export_after
    from pinfold.nodes.train.plan.placement import cluster_of
    from pinfold.store.runs import Store

    cluster = SlurmCluster(accelerator="H100:8", nodes=4, cpus=64)
    run = run.override({"checkpoints.export_on": "cpu", "execution.mesh.fsdp": 8})
    placement = run_placement(cluster, run, Store.open("/store"))
    job = export_after(RunJob(id="a", store="/store", run=run, header={}, placement=placement))
    asked = cluster_of(cluster, job)
    assert (asked.accelerator, asked.node_count, asked.cpus, asked.memory_gib) == (None, 1, 16, 2)
    assert (job.placement.platform, job.run.execution.mesh.fsdp) == ("cpu", None)


@pytest.mark.parametrize("export_on", ["trainer", "cpu"])
def test_the_next_run_trains_while_one_is_exported(experiment, hooks, export_on):
    """While the first run's export is held, the second run trains and the third waits."""
    sweep = ["--set", f"checkpoints.export_on={export_on}", "--rates", "1e-2,2e-2,3e-2"]
    paths = [Path(run["path"]) for run in experiment("plan", *sweep).runs]
    launcher = experiment.start(*sweep, env=hooks.holding_at("hf.partial/config.json"))
    try:
        wait_for(lambda: steps_logged(paths[1]) == 12, seconds=120)
        time.sleep(1)
        assert sum((path / "record.json").exists() for path in paths) == 2
        assert not any((path / "hf").exists() for path in paths)
    finally:
        launcher.kill()
        launcher.communicate()


def test_no_run_overlaps_that_is_large_limited_or_goes_on_from_the_exported_one(run):
    def overlap(run, cluster, **following):
        job = RunJob(id="a", store="/store", run=run, header={}, placement=Placement())
        return can_overlap_export(cluster, job, job.replace(id="b", **following))

    large = run.override({"model.width": 2**16, "model.mlp_width": 2**20})
    assert overlap(run, ThisMachine())
    assert not overlap(run, ThisMachine(max_runs=1))
    assert not overlap(large, ThisMachine())
    assert not overlap(run, ThisMachine(), shorter_runs=("a",))

    long_check = run.override({"model.width": 512, "model.mlp_width": 4096, "train.seq_len": 1024})
    assert not overlap(long_check, ThisMachine())
    # Beside a run on a GPU the check's length does not count, so only memory refuses `large`.
    on_gpu = Placement(platform="gpu")
    assert overlap(long_check, ThisMachine(), placement=on_gpu)
    assert not overlap(large, ThisMachine(), placement=on_gpu)
