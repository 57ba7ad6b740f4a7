"""The ways to a faster step, on four CPU devices: each changes the numbers by rounding alone."""

import json
import sys

import pytest

import pinfold as pf
from support import ROOT, tiny
from support.launching import assert_same_but_for_rounding, call, record, sets
from support.torch_environments import run_checks_of

ON_FOUR_DEVICES = """
import itertools, json, re, sys
from pinfold.engines.engine import open_engine
from support.tiny import prepared, tiny_run

found = {}
for name, changes in json.loads(sys.argv[2]).items():
    run = tiny_run(sys.argv[1]).override(changes)
    with open_engine(run) as engine:
        engine.initialize()
        rows = [dict(row) for row in itertools.islice(engine.updates(prepared(run)), 3)]
        program = engine._lowered_step().compile().as_text()
    # Each is named after the place in the step that it comes from.
    collectives = re.findall(r" (?:all-\\S+|reduce-scatter)\\(.*", program)
    found[name] = {
        "rows": rows,
        "products": len(re.findall(r" dot\\(", program)),
        "traffic_in_loops": sum("while" in one and "{'model'}" not in one for one in collectives),
        "has_float8": "f8e4m3fn" in program and "f8e5m2" in program,
    }
print(json.dumps(found))
"""
# More than one block of the loss's kernel.
USUAL = {"train.batch_size": 8, "execution.microbatch": 1, "model.vocab_size": 8400}
WAYS = {
    "usual": {"execution.overlap": True, "execution.deterministic": True},
    "mlp": {"execution.recompute": "mlp", "execution.loss_kernel": "fused"},
    "elementwise": {"execution.recompute": "elementwise", "execution.loss_kernel": "fused"},
    "once": {"execution.reduce_once": True, "execution.loss_kernel": "plain"},
    "once, split": {"execution.reduce_once": True, "execution.mesh.tensor": 2},
    "float8": {"train.precision": "float8", "execution.recompute": "mlp"},
}


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """The first sets XLA's flags for all, and XLA would refuse one that it does not know."""
    tiny.write_data(folder := tmp_path_factory.mktemp("fast"))
    tiny.write_tokenizer(folder / "tokenizer", [f"w{number}" for number in range(8397)])
    ways = json.dumps({name: USUAL | changes for name, changes in WAYS.items()})
    four = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    said = call([sys.executable, "-c", ON_FOUR_DEVICES, folder, ways], ROOT / "tests", four)
    return json.loads(said.expect(0).out.splitlines()[-1])


@pytest.mark.engine
@pytest.mark.parametrize("way", ["mlp", "elementwise", "once", "once, split"])
def test_levanter_gives_the_usual_steps(steps, way):
    for ours, usual in zip(steps[way]["rows"], steps["usual"]["rows"], strict=True):
        assert ours == pytest.approx(usual, rel=1e-5)


@pytest.mark.engine
def test_each_does_what_it_says(steps):
    assert steps["elementwise"]["products"] == steps["mlp"]["products"] - 2
    assert steps["once"]["traffic_in_loops"] == 0 < steps["usual"]["traffic_in_loops"]
    assert [name for name in steps if steps[name]["has_float8"]] == ["float8"]
    for ours, usual in zip(steps["float8"]["rows"], steps["usual"]["rows"], strict=True):
        assert ours == pytest.approx(usual, rel=0.1) and ours != pytest.approx(usual, rel=1e-4)


@pytest.mark.engine
def test_torch_in_its_own_process():
    run_checks_of("exp46", "fast_steps").expect(0)


@pytest.mark.engine
def test_every_layout_of_four_torch_ranks_gives_the_losses_of_one_process():
    run_checks_of("exp46", "layouts").expect(0)


@pytest.mark.engine
@pytest.mark.parametrize("framework", ["transformers"])
def test_all_of_them_at_once_under_fsdp(experiment, finished):
    changes = {"devices": 2, "microbatch": 1, "recompute": "elementwise", "loss_kernel": "fused"}
    changes |= dict.fromkeys(["reduce_once", "overlap", "deterministic"], True)
    run = experiment(*sets({f"execution.{name}": value for name, value in changes.items()})).run
    (attempt,) = record(run["path"])["attempts"]
    assert (attempt["mesh"], attempt["loss_kernel"]) == ([1, 2, 1], "fused")
    assert_same_but_for_rounding(run["path"], finished.outcome.run["path"])
    assert run["exports"]["hf"]["weights_sha256"] == run["weights_sha256"]


def test_only_float8_is_in_the_id(experiment):
    ways = {"recompute": "mlp", "loss_kernel": "fused", "reduce_once": True, "overlap": True}
    placed = sets({f"execution.{name}": value for name, value in ways.items()})
    narrow, eight = (sets({"train.precision": name}) for name in ("bfloat16", "float8"))
    ids = [experiment("plan", *options).run["id"] for options in (narrow, narrow + placed, eight)]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"execution.recompute": "mlp", "execution.gradient_checkpointing": False}, "needs exec"),
        ({"execution.deterministic": True, "execution.attention": "fa4"}, "no fixed order"),
        ({"train.precision": "float8", "dpo.beta": 0.1}, "not for DPO"),
        ({"execution.reduce_once": True, "dpo.beta": 0.1}, "does not apply to DPO on Levanter"),
        ({"execution.loss_kernel": "xla", "engine": "torch"}, "is Levanter's"),
        ({"execution.loss_kernel": "fused", "loss.function": "mine:term"}, "all the logits"),
    ],
)
def test_one_that_would_do_nothing_or_harm_is_refused(changes, message):
    with pytest.raises(pf.InputError, match=message):
        tiny.tiny_run().override(changes)
