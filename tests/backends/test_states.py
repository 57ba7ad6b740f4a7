"""What a scheduler's answer means for a job, and which jobs share a node's environment."""

import re
from types import SimpleNamespace

import pytest

from pinfold.backends.bundle import make_bundle
from pinfold.backends.iris.backend import IrisBackend
from pinfold.backends.iris.profile import Iris, IrisCluster
from pinfold.backends.slurm import backend as slurm
from pinfold.backends.slurm.profile import SlurmCluster
from pinfold.nodes.train.spec.job import RunJob
from pinfold.project.locks.lock import Lock
from pinfold.project.pins import harness
from pinfold.spec.job import Placement
from support import ROOT


@pytest.mark.parametrize(
    ("tasks", "state"),
    [
        ("COMPLETED COMPLETED", "succeeded"),
        ("COMPLETED FAILED", "failed"),
        ("FAILED PENDING", "queued"),
        ("FAILED PENDING RUNNING", "running"),
    ],
)
def test_a_slurm_array_goes_on_with_any_task_and_succeeds_only_with_all(monkeypatch, tasks, state):
    rows = [f"7|{task}|None|{index}" for index, task in enumerate(tasks.split())]
    monkeypatch.setattr(slurm, "_call", lambda *_: "\n".join(rows))
    assert slurm.SlurmBackend(SlurmCluster()).poll({"id": "7"}).state == state


@pytest.mark.parametrize(("theirs", "ours"), [("killed", "cancelled"), ("worker_failed", "failed")])
def test_a_job_that_iris_has_killed_was_cancelled(monkeypatch, theirs, ours):
    client = SimpleNamespace(call=lambda *_: {"state": theirs, "error": ""}, close=lambda: None)
    monkeypatch.setattr("pinfold.backends.iris.backend.iris_client", lambda _: client)
    monkeypatch.setattr(IrisBackend, "_where", lambda *_: {})
    assert (
        IrisBackend(IrisCluster(iris=Iris(local=True))).poll({"id": "/someone/job"}).state == ours
    )


def test_a_changed_harness_gets_another_environment_on_a_node(run, tmp_path, monkeypatch):
    job = RunJob(id="0" * 16, store=str(tmp_path), run=run, header={}, placement=Placement())

    def environment_of(wheel):
        monkeypatch.setattr(harness, "wheel", lambda: ("pinfold-0-py3-none-any.whl", wheel))
        script = make_bundle(job, SlurmCluster(), Lock.read(ROOT)).files["start.sh"]
        return re.search(rb"(?m)^environment=.*", script)[0]

    assert environment_of(b"before") == environment_of(b"before") != environment_of(b"after")
