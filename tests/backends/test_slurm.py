"""Real Slurm, with two nodes."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support import chat
from support.launching import (
    assert_same_but_for_rounding,
    call,
    curve,
    finish,
    is_alive,
    record,
    wait_for,
)
from support.maps import survive_a_killed_task, with_no_launcher_tokenizing
from support.pipeline import (
    MANY,
    MIXED,
    nodes,
    pipeline,
    see_array_through,
    see_mixed_graph_through,
    states,
)
from support.repos import pinfold
from support.rl import rl_experiment
from support.scoring import log_of, with_sets
from support.servers import need, slurm_cluster
from support.surfaces import surface

pytestmark = pytest.mark.system
OWN_ENVIRONMENT = 'backend = "slurm"\ninstall = false\n'
TOKEN = "planted-0123456789"


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster(accounting=False) as env:
        yield env


def control(env, *command):
    return call(command, "/", env).expect(0).out


@pytest.mark.engine
def test_two_nodes_install_the_lock_and_get_what_is_forwarded(experiment, finished, slurm):
    cluster = experiment.profile(
        'backend = "slurm"\nnodes = 2\ncpus = 2\nsecrets = ["MY_LOGIN"]\n'
        '[env]\nNCCL_DEBUG = "WARN"\nNCCL_IB_HCA = "$(touch hacked) \'x"\n'
        '[slurm]\npartition = "main"\naccount = "lab"\ntime = "01:00:00"\n'
    )
    env = slurm | {"JAX_PLATFORMS": "tpu", "JAX_DEBUG_NANS": "false", "MY_LOGIN": TOKEN}
    store = experiment.folder / "a 100%j é $HOME"
    shown = experiment("plan", *cluster, "--store", store, "--show", env=env).run["submission"]
    run = experiment(*cluster, "--store", store, env=env).run

    assert run["id"] == finished.outcome.run["id"] and "hf" in run["exports"]
    assert_same_but_for_rounding(run["path"], finished.outcome.run["path"])
    (attempt,) = record(run["path"])["attempts"]
    assert (len(attempt["hosts"]), attempt["hardware"]["devices"]) == (2, 2)
    assert attempt["forwarded"] == {
        "JAX_DEBUG_NANS": "false",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "NCCL_DEBUG": "WARN",
        "NCCL_IB_HCA": "$(touch hacked) 'x",
    }
    assert attempt["forwarded"].items() <= attempt["environment"].items()
    folder = Path(attempt["job"]["folder"])
    for name in ("batch.sh", "task.sh", "start.sh", "job.json"):
        submitted = (folder / name).read_text().replace(f'"{attempt["launch"]}"', "null")
        assert submitted == shown["files"][name]
    assert "--require-hashes" in shown["files"]["start.sh"] and (folder / "output.log").exists()
    assert list(Path(os.environ["PINFOLD_CACHE"]).glob("environments/*/lib/*/*/pinfold/py.typed"))
    stored = [file for file in store.rglob("*") if file.is_file()]
    assert not any(file.name == "hacked" or TOKEN.encode() in file.read_bytes() for file in stored)
    assert "Saving checkpoint" in experiment("logs", "--store", store, "--rank", 1).run["log"]


@pytest.mark.parametrize("framework", ["torch"])
def test_torch_on_two_nodes_of_two_processes_hands_over_and_agrees_with_one(
    experiment, finished, slurm, hooks
):
    cluster, env = experiment.profile(f"{OWN_ENVIRONMENT}nodes = 2"), slurm | hooks.env
    env["OWN_NAMES"] = f"{socket.gethostname()} {socket.gethostbyname(socket.gethostname())}"
    options = [*cluster, "--set", "execution.devices=4", "--set", "execution.mesh.data=2"]
    hooks.hold(8)
    launcher = experiment.start(*options, env=env)
    hooks.await_held()
    control(slurm, "scancel", "--signal=USR1", experiment("status", env=slurm).run["job"]["id"])
    hooks.await_stop(8)
    hooks.release()
    run = finish(launcher).run
    attempts = record(run["path"])["attempts"]
    assert [one.get("interrupted_by") for one in attempts] == ["time limit", None]
    assert attempts[-1]["mesh"] == [2, 2, 1] and "hf" in run["exports"]
    assert_same_but_for_rounding(run["path"], finished.outcome.run["path"])


def test_a_time_limit_and_a_requeue_resume_to_the_same_bits(experiment, finished, slurm, hooks):
    cluster, env = experiment.profile(f"{OWN_ENVIRONMENT}retries = 0"), slurm | hooks.env
    hooks.hold(4)
    job = experiment(*cluster, "--detach", env=env).run["job"]["id"]
    hooks.await_held()
    follower = experiment.start("logs", "--follow", env=slurm)
    launcher = experiment.start(*cluster, env=env)
    assert experiment("status", env=slurm).run["job"]["state"] == "running"

    control(slurm, "scancel", "--signal=USR1", job)
    hooks.await_stop(4)
    hooks.hold(3)
    (hooks.folder / "hold-4").unlink()
    hooks.await_held()
    control(slurm, "scontrol", "requeue", job)
    hooks.await_stop(3)
    hooks.release()
    assert experiment("status", env=slurm).run["state"] == "running"

    outcome = finish(launcher)
    assert f"is already job {job}" in outcome.err
    assert outcome.run["weights_sha256"] == finished.outcome.run["weights_sha256"]
    assert curve(outcome.run["path"]) == curve(finished.outcome.run["path"])
    attempts = record(outcome.run["path"])["attempts"]
    assert [one.get("interrupted_by") for one in attempts] == ["time limit", "signal", None]
    assert {one["job"]["id"] for one in attempts} == {job}
    assert finish(follower).run["log"].count("Starting after step") == 3


def test_rl_that_is_requeued_inside_a_batch_gives_this_machines_bits(tmp_path, slurm, hooks):
    experiment = rl_experiment(tmp_path / "exp", **{"rl.updates": 3, "rl.reward": "mine:noisy"})
    here = experiment("--store", "here").run
    cluster, env = experiment.profile(f"{OWN_ENVIRONMENT}retries = 0"), slurm | hooks.env
    hooks.hold(4)
    job = experiment(*cluster, "--detach", env=env).run["job"]["id"]
    hooks.await_held()
    control(slurm, "scontrol", "requeue", job)
    hooks.await_stop(4)
    hooks.release()
    run = experiment(*cluster, env=env).run
    assert [attempt["start_step"] for attempt in record(run["path"])["attempts"]] == [0, 4]
    assert (run["weights_sha256"], curve(run["path"])) == (
        here["weights_sha256"],
        curve(here["path"]),
    )


def test_a_queued_job_is_shown_awaited_limited_and_stopped(experiment, slurm):
    cluster = experiment.profile(f'{OWN_ENVIRONMENT}[slurm]\npartition = "closed"')
    three = [*cluster, "--rates", "1e-2,2e-2,3e-2"]

    def states():
        return [run["state"] for run in experiment("status", *three, env=slurm).runs]

    other = control(slurm, "sbatch", "--parsable", "--partition=closed", "--wrap=true").strip()
    assert "job:" in experiment(*three, "--after", other, env=slurm, code=2).err
    flags = ["--detach", "--after", f"job:{other}", "--max-runs", 2, "--stagger", 2]
    launcher = experiment(*three, *flags, env=slurm).json["launcher"]
    assert states() == ["planned"] * 3
    control(slurm, "scancel", other)
    wait_for(lambda: states() == ["running", "running", "planned"], seconds=60)
    first, second = (
        json.loads(file.read_text())["submitted"]
        for file in experiment.folder.glob("runs/*/submissions/1.json")
    )
    assert abs(first - second) >= 2
    assert "(queued)" in call(experiment.command("status", *three), "/", slurm).out
    assert "Could not ask" in experiment("status", *three, env={"PATH": ""}).runs[0]["message"]
    assert "--force" in experiment(env={"PATH": ""}, code=1).run["message"]

    stopped = experiment("stop", *three, env=slurm).runs
    assert [run["state"] for run in stopped] == ["stopped", "stopped", "planned"]
    wait_for(lambda: not Path(f"/proc/{launcher['pid']}/cwd").exists(), seconds=60, pause=0.1)
    assert control(slurm, "squeue", "--noheader") == ""


def test_what_slurm_refuses_or_fails_early_is_named(experiment, slurm):
    refused = experiment.profile(f'{OWN_ENVIRONMENT}[slurm]\npartition = "nope"')
    run = experiment(*refused, env=slurm, code=1).run
    assert run["state"] == "failed" and "invalid partition" in run["message"].lower()
    broken = experiment.profile(f'{OWN_ENVIRONMENT}[slurm]\nsetup = ["modul load cuda"]')
    assert "modul: command not found" in experiment(*broken, env=slurm, code=1).run["message"]
    assert "command not found" in experiment("logs", env=slurm).run["log"]


@pytest.mark.engine
def test_a_node_without_its_gpu_fails_at_the_start(experiment, slurm, tmp_path):
    (tmp_path / "jax_cuda13_plugin-0.dist-info").mkdir()  # Enough for preflight, and not for JAX.
    lock = experiment.folder / "requirements.lock"
    lock.write_text(lock.read_text() + "jax-cuda13-plugin==0\n")
    cluster = experiment.profile(f'{OWN_ENVIRONMENT}accelerator = "H100:2"')
    run = experiment(*cluster, env=slurm | {"PYTHONPATH": str(tmp_path)}, code=1).run
    assert "needs a GPU, but JAX found only a CPU" in run["message"] and run["step"] == 0


def test_apptainer_with_its_mounts_and_limits(experiment, finished, slurm, tmp_path):
    need("apptainer")
    image, python = tmp_path / "image", Path(sys.executable).resolve()
    for name in ("tmp", "proc", "sys", "dev", "etc", "root"):
        (image / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    subprocess.run(["apptainer", "-q", "build", experiment.folder / "a.sif", image], check=True)
    seen = [sys.prefix, python.parents[1], Path(__file__).parents[2] / "lib"]
    mounts = json.dumps(["/usr", *(f"{path}:{path}:ro" for path in seen)])
    cluster = experiment.profile(
        f'{OWN_ENVIRONMENT}[slurm.container]\nruntime = "apptainer"\nimage = "a.sif"\n'
        f"mounts = {mounts}\nlimits = {{ nofile = 999 }}\n"
    )
    launcher = experiment.start(*cluster, "--stop-at", 5, env=slurm)
    path = experiment.path()
    wait_for(lambda: (path / "record.json").exists() or launcher.poll() is not None)
    process = Path(f"/proc/{record(path)['attempts'][0]['pid']}")
    assert b"APPTAINER_CONTAINER=" in (process / "environ").read_bytes()
    assert " 999 " in (process / "limits").read_text()
    finish(launcher)
    # Stopped on one back end, it goes on on another.
    submission = path / "submissions/1.json"
    submission.write_text(json.dumps(json.loads(submission.read_text()) | {"end": None}))
    on_a_laptop = experiment(env={"PATH": ""}).run
    assert on_a_laptop["weights_sha256"] == finished.outcome.run["weights_sha256"]
    refused = experiment.profile(f'{OWN_ENVIRONMENT}[slurm]\npartition = "nope"')
    assert "partition" in experiment(*refused, "--from-step", 9, env=slurm, code=1).run["message"]


@pytest.mark.parametrize("accounting", [False, True])
def test_status_after_slurm_has_forgotten_the_job(experiment, accounting):
    cluster = experiment.profile(f'{OWN_ENVIRONMENT}[slurm]\nsetup = ["echo no disk; exit 3"]')
    with slurm_cluster(accounting) as env:
        # The controller's list is as it will be once the job has aged out of it.
        stub = experiment.folder / "bin/squeue"
        stub.parent.mkdir()
        stub.write_text("#!/bin/sh\n")
        stub.chmod(0o755)
        forgetful = env | {"PATH": f"{stub.parent}:{os.environ['PATH']}"}
        experiment(*cluster, "--detach", env=env, code=None)
        wait_for(lambda: not control(env, "squeue", "--noheader"), pause=0.2)
        if accounting:
            wait_for(lambda: "FAILED" in control(env, "sacct", "-nPX", "-o", "State"), pause=0.2)
        submission = experiment.path() / "submissions/1.json"
        submission.write_text(json.dumps(json.loads(submission.read_text()) | {"end": None}))
        run = experiment("status", env=forgetful).run
    assert run["state"] == ("failed" if accounting else "stopped") and "no disk" in run["message"]
    assert ("FAILED" if accounting else "no longer knows") in run["message"]


def test_a_detached_mixed_graph_gives_each_node_its_own_job(tmp_path, slurm):
    experiment = pipeline(tmp_path / "exp", MIXED, "levanter")
    cluster = experiment.profile(f"{OWN_ENVIRONMENT}nodes = 2\ncpus = 1")
    found = see_mixed_graph_through(experiment, cluster, slurm)
    for name, hosts in {"corpus": 1, "tiny": 2, "size": 1}.items():
        assert f"--nodes={hosts}\n" in Path(found[name]["job"]["folder"], "batch.sh").read_text()


def test_a_detached_search_on_s3_finds_what_this_machine_finds(tmp_path, slurm, s3):
    body = """
        axes = {"options.rate": pf.Geometric(start=4e-3)}
        found = pf.search(bowl(noise=0.01), axes, "loss", name="found")
        return [pf.compare(baseline=bowl(noise=0.01), candidate=found, metric="loss", seeds=2)]
    """
    experiment = surface(tmp_path, body)
    there = [*experiment.profile(OWN_ENVIRONMENT), "--store", s3]
    experiment(*there, "--detach", "--note", "on Slurm", env=slurm)
    here = nodes(experiment())

    def finished():
        found = nodes(experiment("status", *there, env=slurm))
        return found["comparison"]["state"] == "done" and found

    found = wait_for(finished, pause=1)
    assert {name: (n["id"], n["final"]) for name, n in found.items()} == {
        name: (n["id"], n["final"]) for name, n in here.items()
    }
    history = ("history", "--store", s3)
    wait_for(lambda: pinfold(tmp_path, *history).json["launches"][0]["state"] == "done", 60, 1)
    [launch] = pinfold(tmp_path, *history).json["launches"]
    assert launch["cost"]["jobs"] == 8 and "found is better than base" in launch["result"]


def test_functions_are_one_array_in_which_each_fails_or_stops_alone(tmp_path, slurm):
    experiment = pipeline(tmp_path / "exp", MANY)
    job = see_array_through(experiment, experiment.profile(f"{OWN_ENVIRONMENT}cpus = 1"), slurm)
    assert "--array=0-4\n" in Path(job["folder"], "batch.sh").read_text()


def test_an_array_leaves_the_queue_with_its_last_function(tmp_path, slurm):
    experiment = pipeline(tmp_path / "exp", MANY)
    closed = experiment.profile(f'{OWN_ENVIRONMENT}[slurm]\npartition = "closed"')
    options = [*closed, "--hold", "gate"]
    experiment(*options, "--detach", env=slurm)
    experiment("stop", *options, "--only", "loud*", env=slurm)
    found = states(experiment("status", *options, env=slurm))
    assert sorted(found.values()) == ["running"] * 3 + ["stopped"] * 2
    assert len(control(slurm, "squeue", "--noheader").splitlines()) == 1
    experiment("stop", *options, env=slurm)
    assert control(slurm, "squeue", "--noheader") == ""


def test_500_functions_queue_once(tmp_path, slurm):
    body = "return [made(f'f{n}', 'split', {'raw': 'train.jsonl'}, share=n) for n in range(500)]"
    experiment = pipeline(tmp_path / "exp", body)
    closed = experiment.profile(f'{OWN_ENVIRONMENT}[slurm]\npartition = "closed"')
    launched = experiment(*closed, "--detach", env=slurm).json["artifacts"]
    try:
        assert len(control(slurm, "squeue", "--noheader").splitlines()) == 1
        assert len(control(slurm, "squeue", "--noheader", "--array").splitlines()) == 500
        assert [node["state"] for node in launched] == ["running"] * 500
    finally:
        experiment("stop", *closed, env=slurm)
    assert control(slurm, "squeue", "--noheader") == ""


def test_maps_and_tokenizing_are_arrays_on_cpus_that_survive_a_killed_task(tmp_path, slurm, s3):
    (tmp_path / "cluster.toml").write_text(
        f"{OWN_ENVIRONMENT}cpus = 1\nmemory_gib = 9"
    )  # One a node.
    found = survive_a_killed_task(
        tmp_path, ["--cluster", tmp_path / "cluster.toml", "--store", s3], slurm
    )
    for name, tasks in {"kept": "0-1", "tokens": "0-0"}.items():
        assert f"--array={tasks}\n" in Path(found[name]["job"]["folder"], "batch.sh").read_text()


def test_a_tokenizing_job_is_stopped_by_itself_and_not_with_one_of_its_runs(experiment, slurm):
    profile = f'{OWN_ENVIRONMENT}[slurm]\ncpu_partition = "closed"'
    cluster = [*with_no_launcher_tokenizing(experiment).profile(profile), "--rates", "1e-2,2e-2"]
    launched = experiment(*cluster, "--detach", env=slurm).json
    (tokens,) = launched["artifacts"]
    experiment("stop", *cluster, "--only", "*1e-2", env=slurm)
    assert states(experiment("status", *cluster, env=slurm))[tokens["name"]] == "running"
    stopped = experiment("stop", *cluster, "--only", tokens["id"], env=slurm)
    assert states(stopped) == {tokens["name"]: "stopped"}
    wait_for(lambda: not is_alive(launched["launcher"]["pid"]), pause=0.2)
    cluster = experiment.profile(OWN_ENVIRONMENT)
    assert experiment(*cluster, "--stop-at", 1, env=slurm).run["step"] == 1


def test_bad_data_fails_its_tokenizing_job_and_no_run_is_submitted(experiment, slurm):
    cluster = with_no_launcher_tokenizing(experiment).profile(OWN_ENVIRONMENT)
    data = experiment.folder / "train.jsonl"
    data.write_text(data.read_text() + '{"text": 1}')
    outcome = experiment(*cluster, env=slurm, code=1)
    (tokens,) = outcome.json["artifacts"]
    assert tokens["state"] == "failed" and f"{data}:27: 'text' must be text" in tokens["message"]
    assert outcome.run["job"] is None and f"needs {tokens['name']}" in outcome.run["message"]


@pytest.mark.parametrize("framework", ["levanter"])
def test_the_doctor_examines_one_node_and_trains_on_all(experiment, slurm):
    cluster = experiment.profile(f"{OWN_ENVIRONMENT}nodes = 2")
    only = ["--only", "store", "--only", "jax.devices", "--only", "cluster.*"]
    env = slurm | {"JAX_PLATFORMS": "cpu"}
    checks = pinfold(experiment.folder, "doctor", *cluster, *only, env=env).json["checks"]
    assert [one["state"] for one in checks] == ["passed"] * 3 and checks[-1]["nodes"] == 2
    assert not list(experiment.folder.glob("runs/**/record.json"))


def test_an_evaluations_rows_are_shared_among_the_tasks_of_an_array(tmp_path, slurm):
    body = """
        judged = pf.Answers(source="next.jsonl", function="judge:follows", temperature=1, count=2)
        sets = {"answers": {"next": judged.replace(max_tokens=3)}, "texts": {"news": "news.jsonl"}}
        return [pf.Evaluate(name="scores", model=tiny, workers=2, **sets)]
    """
    experiment = with_sets(tmp_path / "exp", body)
    local = nodes(experiment("--store", tmp_path / "local"))["scores"]
    shared = nodes(experiment(*experiment.profile(f"{OWN_ENVIRONMENT}cpus = 1"), env=slurm))[
        "scores"
    ]
    assert (shared["id"], shared["final"]) == (local["id"], local["final"])
    assert "--array=0-1" in Path(shared["job"]["folder"], "batch.sh").read_text()
    made = [int(count) for count in re.findall(r"(\d+) made,", log_of(shared))]
    assert sum(made) == 16 + 1 and max(made) < 16


@pytest.mark.engine
def test_chats_pairs_and_duplicates_are_arrays_too(tmp_path, slurm, s3):
    body = """
        prompts = pf.Source(path="pairs.jsonl", column="prompt")
        unique = pf.Deduplicate(name="unique", source=prompts, part_bytes=500)
        by_epochs = tiny.override({"train.epochs": 0.5})
        pairs = {"sft": None, "dpo": pf.Dpo(), "data.train": "pairs.jsonl", "data.validation": None}
        return [by_epochs, by_epochs.override({"name": "pairs", **pairs}), unique]
    """
    experiment = with_no_launcher_tokenizing(pipeline(tmp_path / "exp", body, "levanter"))
    run = chat.sft_run(experiment.folder)
    (experiment.folder / "run.json").write_text(json.dumps(run.to_dict()))
    cluster = [*experiment.profile(f"{OWN_ENVIRONMENT}cpus = 1"), "--store", s3, "--map-workers", 2]
    elsewhere = slurm | {"PINFOLD_CACHE": str(tmp_path / "cache")}
    found, local = nodes(experiment(*cluster, env=elsewhere)), nodes(experiment())
    assert len(found.keys() - local.keys()) == 2
    for name in ("unique", *found.keys() - local.keys()):
        assert "--array=" in Path(found[name]["job"]["folder"], "batch.sh").read_text()
    for name, one in local.items():
        assert found[name]["id"] == one["id"]
        results = {key: value for key, value in one["final"].items() if "throughput" not in key}
        assert {key: found[name]["final"][key] for key in results} == pytest.approx(
            results, abs=1e-4
        )
