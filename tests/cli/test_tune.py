import pytest

from pinfold.backends.slurm.profile import SlurmCluster
from pinfold.preflight.fitting import fit
from pinfold.preflight.hardware import hardware_of
from pinfold.preflight.probes import alternatives
from support.launching import record

UNKNOWN_FLAG = "--xla_no_such_flag=1"


@pytest.mark.engine
def test_probes_are_ranked_by_speed_and_the_winners_flags_can_be_launched(experiment):
    probes = ["--over", "microbatch,xla", f"--xla-flags={UNKNOWN_FLAG}", "--steps", 4]
    found = experiment("tune", "--rates", "1e-2,2e-2", *probes).json
    runs = {run["probe"]: run for run in found["runs"]}
    assert {probe: run["microbatch"] for probe, run in runs.items()} == {
        "as given": 4,
        "--microbatch 2": 2,
    }
    seconds = [run["step_seconds"] for run in found["runs"]]
    assert seconds == sorted(seconds)
    assert all(record(run["path"])["exports"] == {} for run in found["runs"])
    (crashed,) = found["skipped"]
    assert crashed["probe"].startswith(f"XLA_FLAGS={UNKNOWN_FLAG}")
    is_faster = runs["--microbatch 2"]["step_seconds"] * 1.02 < runs["as given"]["step_seconds"]
    assert found["best"] == {"options": ["--microbatch", "2"] * is_faster, "environment": {}}
    assert experiment("plan", *found["best"]["options"]).run["id"] == experiment("plan").run["id"]


def test_what_preflight_rules_out_is_never_started(experiment):
    huge = ["--set", "model.width=1048576", "--set", "model.layers=4096"]
    error = experiment("tune", *huge, "--over", "attention,checkpointing", code=1).json["error"]
    assert error.count("GiB a device") == 5 and "--attention vanilla" in error
    assert not (experiment.folder / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--over", "kernel"], "Choose from: attention"),
        (["--over", "microbatch", "--microbatch", 2], "would change execution.microbatch"),
        (["--over", "compile"], "does not apply"),
        (["--over", "mesh", "--xla-flags=--x"], "xla among the axes"),
        (["--attention", "fa4"], "needs a GPU"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(experiment, arguments, message):
    assert message in experiment("tune", *arguments, code=2).json["error"]


def test_what_is_tried_on_two_nodes_of_gpus(run):
    run = run.override({"train.batch_size": 128, "execution.microbatch": 4})
    found = fit(run, hardware_of(SlurmCluster(accelerator="H100:8", nodes=2), run))

    def tried(axis):
        return [list(one.changes.values()) for one in alternatives(axis, found, "fa4", 8, None)]

    assert tried("attention") == [["nvte"], ["jax_flash"], ["vanilla"]]
    assert tried("checkpointing") == [["mlp"], ["elementwise"], [False]]
    assert tried("loss") == [["plain"], ["batched_xla"]]
    assert tried("reduce") == tried("overlap") == [[True]]
    assert tried("microbatch") == [[2], [8]]
    assert tried("mesh") == [[2, 8, 1], [16, 1, 1], [1, 8, 2]]
