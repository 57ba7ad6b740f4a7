"""`--detach` and `--after` on this machine."""

import logging
import subprocess
from types import SimpleNamespace

import pytest

from pinfold.backends.scheduled import SubmittedJob
from pinfold.nodes.train.spec.job import RunJob
from support.launching import finish, is_alive, record, wait_for
from support.tiny import tiny_run


def test_a_detached_sweep_waits_for_a_process_and_another_launcher_for_its_run(experiment, hooks):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as awaited:
        hooks.hold(2)
        flags = ["--detach", "--after", awaited.pid, "--stop-at", 2]
        first = experiment(*flags, env=hooks.env)
        waiting = experiment("status").run
        assert waiting["state"] == "planned"
        assert f"in process {first.json['launcher']['pid']}" in waiting["message"]
    hooks.await_held()
    second = experiment.start("--set", "train.seed=1", "--stop-at", 1, "--after", first.run["id"])
    assert any("Waiting for run" in line for line in second.stderr)
    hooks.release()
    (ours,), (theirs,) = (
        record(run["path"])["attempts"] for run in (finish(second).run, first.run)
    )
    assert ours["started"] >= theirs["ended"] and theirs["outcome"] == "stopped"
    wait_for(lambda: not is_alive(first.json["launcher"]["pid"]), seconds=30)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--after", "0123456789abcdef"], "no run has been launched"),
        (["--after", "pid:me"], "takes a process id"),
        (["--after", "job:7"], "no run in this store has the job"),
        (["--store", "s3:/bucket/runs"], "exactly two slashes"),
        (["--priority", "batch"], "would be ignored by the local back end"),
        (["--region", "us-east1"], "--region is for Iris"),
        (["--max-runs", "0"], "--max-runs must be at least 1"),
    ],
)
def test_bad_options(experiment, arguments, message):
    assert message in experiment(*arguments, code=2).err


def test_a_status_that_cannot_be_read_does_not_end_a_sweep(experiment):
    launch = experiment.folder / "launch.py"
    fault = "import pinfold.backends.local.backend as t\nt.LocalJob.status = lambda _: 1 / 0\n"
    launch.write_text(fault + launch.read_text())
    assert experiment("--stop-at", 1).run["step"] == 1


def test_the_hint_to_stop_a_job_names_its_profile(caplog):
    job = RunJob(id="a" * 16, store="s3://b/runs", run=tiny_run(), header={})
    logger = logging.getLogger("pinfold.backends.scheduled")
    with caplog.at_level(logging.INFO, logger.name):
        SubmittedJob(job, SimpleNamespace(id="7")).leave("my lab.toml")
    assert f"stop --only {job.id} --cluster 'my lab.toml' --store s3://b/runs`" in caplog.text
