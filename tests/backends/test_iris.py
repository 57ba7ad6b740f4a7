"""A real Iris controller, with real workers, on loopback."""

import json
import os
import sys

import pytest

from pinfold.backends.iris.backend import IN_A_GANG, TESTED_VERSION
from pinfold.store.processes import is_running
from support import ROOT
from support.launching import call, curve, finish, record, wait_for
from support.maps import survive_a_killed_task
from support.pipeline import MANY, MIXED, pipeline, see_array_through, see_mixed_graph_through
from support.servers import free_port, iris_controller

pytestmark = pytest.mark.system
IRIS_LOCAL = ["--cluster", ROOT / "shared/clusters/iris-local.toml"]
# No client that is 14 days older has all that pinfold calls, so a test sets the controller's date.
AN_OLDER_CLIENT, A_FORTNIGHT_ON = "0.2.224.dev40027069267", {"IRIS_REVISION_DATE": "2026-11-07"}
TOKEN = "planted-0123456789"
PREEMPT = """
import sys
from iris.client.client import IrisClient
from iris.cluster.types import TaskAttempt

with IrisClient.remote(sys.argv[1]) as client:
    client.preempt_tasks([TaskAttempt.from_wire(sys.argv[2] + "/0")])
"""


def submitted(path, number=1):
    return json.loads((path / f"submissions/{number}.json").read_text())["job"]


def preempt(job):
    call([sys.executable, "-c", PREEMPT, job["local"]["url"], job["id"]], "/").expect(0)


@pytest.mark.engine
def test_iris_local_survives_preemption_to_the_bits_of_a_local_run(
    experiment, finished, hooks, monkeypatch
):
    for switch in ("WANDB_MODE", "NO_GCE_CHECK", "AWS_EC2_METADATA_DISABLED", "MARIN_PREFIX"):
        monkeypatch.delenv(switch)
    path = experiment.path()
    hooks.hold(5)
    assert experiment(*IRIS_LOCAL, "--detach", env=hooks.env).run["state"] == "running"
    hooks.await_held()
    # Iris would spin on a closed pipe.
    files = f"/proc/{record(path)['attempts'][0]['pid']}/fd"
    assert all(os.readlink(f"{files}/{number}").startswith("pipe:") for number in (8, 9))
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


def test_retries_are_bounded_and_stop_works_from_another_shell(experiment, hooks):
    text = 'backend = "iris"\nretries = 0\nsecrets = ["MY_LOGIN"]\n[iris]\nlocal = true'
    cluster, env, path = (
        experiment.profile(text),
        hooks.env | {"MY_LOGIN": TOKEN},
        experiment.path(),
    )
    hooks.hold(1)
    launcher = experiment.start(*cluster, "--priority", "interactive", env=env)
    hooks.await_held()
    preempt(submitted(path))
    assert finish(launcher, code=1).run["state"] == "failed"
    assert record(path)["attempts"][0]["job"]["priority"] == "interactive"

    hooks.release()
    hooks.hold(4)
    experiment(*cluster, "--detach", env=env)
    hooks.await_held()
    stopper = experiment.start("stop")
    hooks.await_stop(4)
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
    with iris_controller(tmp_path) as url:
        yield url


def test_a_gang_from_inside_a_job_is_a_root_job_with_its_own_band_region_and_extra(
    experiment, fleet
):
    from iris.client.client import IrisClient
    from iris.cluster.types import JobName

    from pinfold.backends.standalone.iris_calls import ask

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
    assert "Could not install the lock" in run["message"] and "jax-cuda13-plugin" in run["message"]
    assert "jax-cuda13-plugin" in experiment("logs", *flags, "--job").run["log"]
    name = JobName.from_wire(run["job"]["id"])
    with IrisClient.remote(fleet) as client:
        request = ask(client, run["job"]["id"]).request
        assert len({task.worker_id for task in client.list_tasks(name)}) == 2
    assert name.is_root and run["job"]["priority"] == "batch"
    assert request.coscheduling.group_by == "leafgroup" and TOKEN not in str(request)
    assert "region" not in {constraint.key for constraint in request.constraints}

    message = experiment(*flags, "--region", "us-west1", code=1).run["message"]
    assert "not submitted" in message and "us-west1" in message


def test_a_client_that_is_too_old_is_replaced_in_the_profile_and_moves_no_id(experiment, tmp_path):
    def launch(version):
        cluster = experiment.profile(
            f'backend = "iris"\nshared_filesystem = true\ninstall = false\n'
            f'[iris]\ncontroller = "{fleet}"\nversion = "{version}"'
        )
        return experiment(*cluster, "--stop-at", 1, code=None)

    with iris_controller(tmp_path, A_FORTNIGHT_ON) as fleet:
        refused = launch(AN_OLDER_CLIENT).run
        assert "client is too old" in refused["message"] and "iris.version" in refused["message"]
        run = launch(TESTED_VERSION).run
    assert (run["id"], run["step"]) == (refused["id"], 1)
    assert "marin-iris[controller]==0.0.1 could not be installed" in launch("0.0.1").expect(2).err


def test_a_detached_mixed_graph_on_s3(tmp_path, s3):
    experiment = pipeline(tmp_path / "exp", MIXED)
    found = see_mixed_graph_through(experiment, [*IRIS_LOCAL, "--store", s3])
    assert found["size"]["path"].startswith(f"{s3}/artifacts/")
    assert {one["job"]["backend"] for one in found.values()} == {"iris"}


def test_maps_and_tokenizing_are_replicas_that_survive_a_killed_task(tmp_path, s3):
    found = survive_a_killed_task(tmp_path, [*IRIS_LOCAL, "--store", s3])
    assert {one["job"]["backend"] for one in found.values()} == {"iris"}


def test_functions_are_the_replicas_of_one_job(tmp_path):
    experiment = pipeline(tmp_path / "exp", MANY)
    with iris_controller(tmp_path) as fleet:
        profile = 'backend = "iris"\nshared_filesystem = true\ninstall = false\n'
        see_array_through(
            experiment, experiment.profile(f'{profile}[iris]\ncontroller = "{fleet}"')
        )
