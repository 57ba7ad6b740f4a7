"""However a run is broken off, the same command ends with the same bits."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from pinfold.store.runs import Store
from support.launching import (
    curve,
    finish,
    is_alive,
    kept_steps,
    on_every_engine,
    record,
    sets,
    steps_logged,
    wait_for,
)

# Long enough to be caught in the middle, on a machine of any speed.
LONG = sets({"train.steps": 150, "train.eval_every": 50, "checkpoints.every": 10})


@pytest.fixture
def unbroken(trained_once, framework):
    return trained_once(framework, *LONG).outcome.run


def assert_same(run, unbroken):
    assert (run["id"], run["state"]) == (unbroken["id"], "done")
    assert run["weights_sha256"] == unbroken["weights_sha256"]
    assert curve(run["path"]) == curve(unbroken["path"])
    assert kept_steps(run["path"]) == kept_steps(unbroken["path"])
    exports = [Path(one["path"], "hf/model.safetensors").read_bytes() for one in (run, unbroken)]
    assert exports[0] == exports[1]


def worker_of(path):
    return record(path)["attempts"][-1]["pid"]


@on_every_engine
def test_kill_9_while_starting_training_saving_and_exporting(experiment, unbroken, hooks):
    path = experiment.path(*LONG)
    moments = [
        ("launcher", "attempt-1-rank-0.log"),
        ("worker", "step-30.partial"),
        ("launcher", "step-60.partial"),
        ("worker", "hf.partial/config.json"),
    ]
    for victim, where in moments:
        launcher = experiment.start(*LONG, env=hooks.holding_at(where))
        hooks.await_held()
        worker = worker_of(path)
        os.kill(launcher.pid if victim == "launcher" else worker, signal.SIGKILL)
        if victim == "worker":
            assert "SIGKILL" in finish(launcher, code=1).run["message"]
        else:
            launcher.communicate()
            wait_for(lambda worker=worker: not is_alive(worker), seconds=30)
        assert experiment("status", *LONG).run["state"] == {"worker": "failed"}.get(
            victim, "stopped"
        )
        assert not (path / "hf").exists()
    assert_same(experiment(*LONG).run, unbroken)
    attempts = record(path)["attempts"]
    assert [a["outcome"] for a in attempts] == ["lost", "failed", "lost", "failed", "done"]
    assert [a["start_step"] for a in attempts[1:]] == [0, 20, 50, 150]
    assert len(list((path / "logs").iterdir())) >= 4


def test_ctrl_c_and_stop_save_the_step_they_land_on_and_end_the_sweep(experiment, unbroken, hooks):
    path = experiment.path(*LONG)
    sweep = [*LONG, "--rates", "1e-2,2e-2"]
    hooks.hold(13)
    launcher = experiment.start(*sweep, env=hooks.env)
    hooks.await_held()
    launcher.send_signal(signal.SIGINT)
    assert any("Stopping after a checkpoint" in line for line in launcher.stderr)
    hooks.release()
    first, second = finish(launcher, code=130).runs
    assert (first["state"], second["state"]) == ("stopped", "planned")
    assert kept_steps(path)[-1] == first["step"] == steps_logged(path)

    hooks.hold(1)
    launcher = experiment.start(*sweep, env=hooks.env)
    hooks.await_held()
    assert experiment("status", *LONG).run["state"] == "running"
    stopping = experiment.start("stop", *sweep)
    hooks.await_stop(1)
    hooks.release()
    assert [run["state"] for run in finish(stopping).runs] == ["stopped", "planned"]
    assert [run["state"] for run in finish(launcher, code=1).runs] == ["stopped", "planned"]
    assert_same(experiment(*LONG).run, unbroken)


def test_two_launchers_train_a_run_once(experiment, unbroken):
    for outcome in [finish(launcher) for launcher in [experiment.start(*LONG) for _ in range(2)]]:
        assert_same(outcome.run, unbroken)
    assert len(record(outcome.run["path"])["attempts"]) == 1


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "pinfold-test", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.engine
def test_a_full_disk(experiment, unbroken, small_disk):
    options = [*LONG, "--store", small_disk / "runs"]
    path = experiment.path(*options)
    checkpoints = Store.open(str(path.parent)).run(path.name).checkpoints
    launcher = experiment.start(*options)
    # Not by the steps logged: those run ahead of a checkpoint that is being written.
    wait_for(lambda: max(checkpoints.steps(), default=0) >= 20)
    with (small_disk / "filler").open("wb", buffering=0) as filler:
        while launcher.poll() is None:
            # Whatever the run frees as it goes is taken too.
            try:
                filler.write(bytes(2**16))
            except OSError:
                continue
    assert "disk is full" in finish(launcher, code=1).run["message"]
    (small_disk / "filler").unlink()
    assert_same(experiment(*options).run, unbroken)
    assert record(path)["attempts"][-1]["start_step"] >= 20


@on_every_engine
def test_stopping_early_and_going_back_to_a_chosen_step(experiment, finished):
    paused = experiment("--stop-at", 5).run
    assert (paused["state"], kept_steps(paused["path"])) == ("stopped", [3, 5])
    assert "Choose from: 3, 5" in experiment("--from-step", 4, code=2).err

    checkpoint = Path(paused["path"], "checkpoints/step-5")
    for file in [*checkpoint.glob("d/*"), *checkpoint.glob("*.distcp")]:
        file.write_bytes(b"")
    assert f"{checkpoint} is damaged" in experiment(code=1).run["message"]

    assert_same(experiment("--from-step", 3).run, finished.outcome.run)
    assert record(paused["path"])["attempts"][-1]["start_step"] == 3
