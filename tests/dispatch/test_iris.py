"""A real Iris controller, with real workers, on loopback."""

import json
import subprocess
import sys
import time

import pytest

from pinfold.dispatch.backends.iris import IN_A_GANG
from pinfold.store.processes import is_running
from support import ROOT
from support.launching import call, curve, finish, record, wait_for
from support.servers import free_port

IRIS_LOCAL = ["--cluster", ROOT / "shared/clusters/iris-local.toml"]
TOKEN = "planted-0123456789"
PREEMPT = """
import sys
from iris.client.client import IrisClient
from iris.cluster.types import TaskAttempt

with IrisClient.remote(sys.argv[1]) as client:
    client.preempt_tasks([TaskAttempt.from_wire(sys.argv[2] + "/0")])
"""
# Regions, and a gang of two GPU hosts that Iris's in-memory cloud provides.
FLEET = """
import sys
from pinfold.dispatch.backends.iris_local import _stay_on_loopback

_stay_on_loopback()
from iris.cluster import local_cluster
from iris.cluster.config import IrisClusterConfig, make_local_config

def group(name, region, vms, **device):
    resources = dict(cpu=8, ram="64GB", disk="100GB", capacity_type="on-demand", **device)
    return dict(
        name=name, buffer_slices=1, max_slices=1, num_vms=vms, resources=resources,
        slice_template=dict(num_vms=vms, gcp=dict(zone=region + "-a")),
        worker=dict(attributes={"region": region, "leafgroup": name}),
    )

groups = {
    "cpu": group("cpu", "us-west1", 1, device_type="cpu"),
    "gpu": group("gpu", "us-east1", 2, device_type="gpu", device_variant="H100", device_count=8),
}
local_cluster.save_credentials = lambda _: None
config = make_local_config(IrisClusterConfig.model_validate({"scale_groups": groups}))
cluster = local_cluster.LocalCluster(config)
print(cluster.start(), flush=True)
sys.stdin.read()
cluster.close()
"""


def submitted(path, number=1):
    return json.loads((path / f"submissions/{number}.json").read_text())["job"]


def preempt(job):
    call([sys.executable, "-c", PREEMPT, job["local"]["url"], job["id"]], "/").expect(0)


def test_iris_local_survives_preemption_to_the_bits_of_a_local_run(
    experiment, finished, hooks, monkeypatch
):
    for switch in ("WANDB_MODE", "NO_GCE_CHECK", "AWS_EC2_METADATA_DISABLED", "MARIN_PREFIX"):
        monkeypatch.delenv(switch)
    path = experiment.path()
    hooks.hold(5)
    assert experiment(*IRIS_LOCAL, "--detach", env=hooks.env).run["state"] == "running"
    hooks.await_held()
    launcher = experiment.start(*IRIS_LOCAL, env=hooks.env)
    preempt(job := submitted(path))
    wait_for(lambda: len(record(path)["attempts"]) == 2, pause=0.1)
    hooks.release()

    outcome, local = finish(launcher), finished.outcome.run
    assert f"is already job {job['id']}" in outcome.err
    assert [outcome.run[key] for key in ("id", "weights_sha256")] == [
        local["id"],
        local["weights_sha256"],
    ]
    assert curve(path) == curve(local["path"])
    attempts = record(path)["attempts"]
    assert [(a["outcome"], a["start_step"]) for a in attempts] == [("lost", 0), ("done", 3)]
    assert {attempt["job"]["priority"] for attempt in attempts} == {"batch"}
    hooks.assert_stayed_home(processes=5)
    wait_for(lambda: not is_running(job["local"]), seconds=60, pause=0.1)


@pytest.mark.slow
def test_retries_are_bounded_and_stop_works_from_another_shell(experiment, hooks):
    text = 'backend = "iris"\nretries = 0\nsecrets = ["MY_LOGIN"]\n[iris]\nlocal = true'
    cluster, env, path = (
        experiment.profile(text),
        hooks.env | {"MY_LOGIN": TOKEN},
        experiment.path(),
    )
    hooks.hold(4)
    launcher = experiment.start(*cluster, "--priority", "interactive", env=env)
    wait_for(lambda: (path / "record.json").exists(), pause=0.1)
    preempt(submitted(path))
    assert finish(launcher, code=1).run["state"] == "failed"
    assert record(path)["attempts"][0]["job"]["priority"] == "interactive"

    experiment(*cluster, "--detach", env=env)
    hooks.await_held()
    stopper = experiment.start("stop")
    wait_for(lambda: list(path.parent.glob("stop-requests/[!.]*")))
    time.sleep(1)  # The worker looks twice a second.
    hooks.release()
    run = finish(stopper).run
    assert (run["state"], run["step"], run["job"]["state"] != "running") == ("stopped", 4, True)
    assert not any(TOKEN.encode() in f.read_bytes() for f in path.parent.rglob("*") if f.is_file())


@pytest.mark.parametrize(("code", "waits"), [(0, False), (1, False), (76, True), (134, True)])
def test_a_rank_that_lost_its_gang_waits_for_iris_to_restart_it(tmp_path, code, waits):
    (tmp_path / "start.sh").write_text(f"exit {code}")
    script = f"sleep() {{ echo waits; }}\n{IN_A_GANG}"
    assert bool(call(["bash", "-c", script], tmp_path).expect(code).out) == waits


def test_a_rank_that_is_told_to_go_saves_and_goes(tmp_path):
    worker = "trap 'echo saved; exit 76' TERM; kill -TERM $PPID; while :; do /bin/sleep 0.1; done"
    (tmp_path / "start.sh").write_text(f"/bin/sleep 1; {worker}")
    script = f"sleep() {{ echo waits; }}\n{IN_A_GANG}"
    assert call(["bash", "-c", script], tmp_path).expect(76).out == "saved\n"


def test_a_jobs_output_outlives_its_local_cluster(experiment, hooks):
    with (hooks.folder / "sitecustomize.py").open("a") as file:
        file.write('if "PINFOLD_RANK" in os.environ:\n    sys.modules["psutil"] = None\n')
    assert "psutil" in experiment(*IRIS_LOCAL, env=hooks.env, code=1).run["message"]
    wait_for(lambda: not is_running(submitted(experiment.path())["local"]), seconds=60, pause=0.5)
    assert "Traceback" in experiment("logs", "--job").run["log"]


def test_a_controller_that_is_not_there_is_an_error_at_once(experiment):
    cluster = experiment.profile(
        'backend = "iris"\nshared_filesystem = true\n'
        f'[iris]\ncontroller = "http://127.0.0.1:{free_port()}"'
    )
    assert "The job was not submitted. Iris:" in experiment(*cluster, code=1).run["message"]


@pytest.fixture
def fleet(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FLEET], cwd=tmp_path, **pipes) as server:
        yield server.stdout.readline().strip()


def test_a_gang_from_inside_a_job_is_a_root_job_with_its_own_band_region_and_extra(
    experiment, fleet
):
    from iris.client.client import IrisClient
    from iris.cluster.types import JobName

    from pinfold.dispatch.backends.iris import _ask

    lock = experiment.folder / "requirements.lock"
    lock.write_text(lock.read_text() + "jax-cuda13-plugin==0.0.0 ; extra == 'gpu'\n")
    cluster = experiment.profile(
        f'backend = "iris"\naccelerator = "H100:8"\nnodes = 2\nshared_filesystem = true\n'
        f'[iris]\ncontroller = "{fleet}"'
    )
    flags = [*cluster, "--set", "train.batch_size=16"]
    driver = {"IRIS_TASK_ID": "/someone/driver/0:0", "IRIS_WORKER_REGION": "us-west1"}
    driver |= {"IRIS_CONTROLLER_ADDRESS": fleet, "HF_TOKEN": TOKEN}
    run = experiment(*flags, env=driver, code=1).run

    # It was placed and started, and then refused a package that has no hash.
    assert "Could not install the lock" in run["message"]
    assert "jax-cuda13-plugin" in experiment("logs", *flags, "--job").run["log"]
    name = JobName.from_wire(run["job"]["id"])
    with IrisClient.remote(fleet) as client:
        request = _ask(client, run["job"]["id"]).request
        assert len({task.worker_id for task in client.list_tasks(name)}) == 2
    assert name.is_root and run["job"]["priority"] == "batch"
    assert request.coscheduling.group_by == "leafgroup" and TOKEN not in str(request)
    assert "region" not in {constraint.key for constraint in request.constraints}

    message = experiment(*flags, "--region", "us-west1", code=1).run["message"]
    assert "not submitted" in message and "us-west1" in message
