"""`pinfold run`: the frozen exp75, whose harness knows no cluster, on today's back ends."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pinfold.cli.run import _split
from pinfold.project.reproduce.results import read_outcome, read_results
from pinfold.project.reproduce.verdict import compare_sweeps
from pinfold.store.runs import NodeFolder
from support import ROOT
from support.launching import call, finish, wait_for
from support.repos import commit, copy_with_history, git, pinfold
from support.servers import iris_controller, slurm_cluster

pytestmark = pytest.mark.system
EXP75 = ["run", "exp75", "--scale", "smoke"]
ITS_ID, ITS_TREE = "28da9fa99b680b10", "811866a07b49ff54d0f2e588126a5f4952210021"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return copy_with_history(tmp_path_factory.mktemp("pinned") / "a lab's repo")


def profile(folder, text):
    (folder / "site.toml").write_text(text)
    return ["--cluster", folder / "site.toml"]


def assert_is_exp75s_run(run):
    folder = NodeFolder.open(run["path"])
    assert (run["id"], run["state"], "hf" in run["exports"]) == (ITS_ID, "done", True)
    assert folder.read_record()["harness"]["tree"] == ITS_TREE
    assert run["final"]["eval/loss"] == pytest.approx(7.21422, rel=1e-4)
    committed = read_results(ROOT / "experiments/exp75", "smoke")
    (verdict,) = compare_sweeps(committed, [read_outcome(folder)], None, True)
    assert verdict.verdict != "different", verdict
    return folder.read_record()["attempts"]


def test_on_slurm_it_is_queued_stopped_and_handed_over_at_a_time_limit(root, tmp_path):
    store = ["--store", tmp_path / "store"]
    with slurm_cluster(accounting=False) as env:
        closed = profile(tmp_path, 'backend = "slurm"\n[slurm]\npartition = "closed"')
        job = pinfold(root, *EXP75, *closed, *store, "--detach", env=env).run["job"]
        assert (
            pinfold(root, *EXP75, "status", *closed, *store, env=env).run["job"]["id"] == job["id"]
        )
        assert pinfold(root, *EXP75, "stop", *closed, *store, env=env).run["state"] == "stopped"
        assert call(["squeue", "--noheader"], "/", env).out == ""

        options = [*profile(tmp_path, 'backend = "slurm"'), *store]
        job = pinfold(root, *EXP75, *options, "--detach", env=env).run["job"]
        log = tmp_path / "store" / ITS_ID / "logs/attempt-1-rank-0.log"
        wait_for(log.exists, pause=0.1)
        call(["scancel", "--signal=USR1", job["id"]], "/", env).expect(0)
        outcome = pinfold(root, *EXP75, *options, env=env)
    assert f"is already job {job['id']}" in outcome.err
    attempts = assert_is_exp75s_run(outcome.run)
    assert [(one["outcome"], one["cluster"]) for one in attempts] == [
        ("stopped", "site"),
        ("done", "site"),
    ]


def test_on_iris_it_travels_through_s3_to_a_node_that_sees_none_of_its_files(root, s3, tmp_path):
    with iris_controller(tmp_path) as url:
        text = f'backend = "iris"\nstore = "{s3}"\n[iris]\ncontroller = "{url}"'
        command = [Path(sys.executable).with_name("pinfold"), *EXP75, *profile(tmp_path, text)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        run = finish(subprocess.Popen([*command, "--json"], cwd=root, **pipes)).run
    assert run["job"]["backend"] == "iris" and run["job"]["priority"] == "batch"
    assert_is_exp75s_run(run)
    assert str(root) not in json.dumps(NodeFolder.open(run["path"]).read_record()["spec"])


def test_on_the_local_iris_cluster_and_then_here(root, tmp_path):
    options = [*EXP75, "--store", tmp_path]
    run = pinfold(root, *options, "--cluster", "iris-local", "--stop-at", 5).run
    assert (run["state"], run["step"], run["job"]["backend"]) == ("stopped", 5, "iris")
    attempts = assert_is_exp75s_run(pinfold(root, *options).run)
    assert [one["cluster"] for one in attempts] == ["iris-local", "local"]


@pytest.mark.parametrize("experiment", ["exp108@87d10e0", "exp46"])
def test_a_launcher_that_knows_clusters_does_not_wait_for_its_own_job(root, tmp_path, experiment):
    name = "*1e-3" if "108" in experiment else "*bf16"
    options = ["--scale", "smoke", "--only", name, "--store", tmp_path, "--stop-at", 1]
    run = pinfold(root, "run", experiment, *options, "--cluster", "iris-local").run
    assert (run["state"], run["step"], run["job"]["state"]) == ("stopped", 1, "succeeded")


def test_what_cannot_work_is_refused_before_the_queue(root, tmp_path):
    two = profile(tmp_path, 'backend = "slurm"\nnodes = 2')
    assert "--nodes 1" in pinfold(root, *EXP75, *two, code=2).err
    assert "no option '--nope'" in pinfold(root, *EXP75, *two, "--nope", code=2).err
    assert "does not send `tune`" in pinfold(root, "run", "exp75", "tune", *two, code=2).err
    assert "Did you mean 'exp75'?" in pinfold(root, "run", "exp76", code=2).err
    assert "is not a commit that has" in pinfold(root, "run", "exp75@nope", code=2).err
    full = pinfold(root, "run", "exp75", "plan", "--scale", "full", "--cluster", "slurm", "--show")
    assert full.run["problems"] == [] and full.run["parameters"] == 1_471_374_336
    assert "#SBATCH --gres=gpu:8" in full.run["submission"]["files"]["batch.sh"]


def test_an_experiment_of_an_earlier_commit_or_a_deleted_one(root):
    """Last, since it changes the copy. The first has the manifest that `uv run` cannot resolve."""
    assert pinfold(root, "run", "exp75@87d10e0", "plan", "--scale", "smoke").run["id"] == ITS_ID
    git(root, "rm", "-rq", "experiments/exp75")
    commit(root, "Delete exp75")
    run = pinfold(root, *EXP75, "plan").run
    assert run["path"] == str(root / "experiments/exp75/runs" / ITS_ID)


@pytest.mark.parametrize(
    ("given", "verb", "ours", "theirs"),
    [
        ("--scale full --cluster a --detach", "run", "--cluster=a --detach", "--scale full"),
        (
            "--variant=deep status --only a --only=b",
            "status",
            "--only=a --only=b",
            "--variant=deep",
        ),
        ("plan --suffix stop", "plan", "", "--suffix stop"),
    ],
)
def test_options_that_place_a_run_are_ours_and_the_rest_the_launchers(given, verb, ours, theirs):
    assert _split(given.split()) == (verb, ours.split(), theirs.split())
