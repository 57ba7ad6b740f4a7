"""Data, fully sharded and tensor parallelism, on eight CPU devices."""

import json
import sys

import pytest

from support import ROOT
from support.launching import assert_same_but_for_rounding, call, record, sets

pytestmark = pytest.mark.engine
EIGHT = {"XLA_FLAGS": "--xla_force_host_platform_device_count=8"}
SHARDS = """
import json, sys
import haliax as hax
from pinfold.engines.engine import open_engine
from support.tiny import tiny_run

found = []
for mesh in json.loads(sys.argv[1]):
    run = tiny_run().override({"train.batch_size": 8, **mesh})
    with open_engine(run) as engine:
        if not found:
            engine.initialize()
        state = engine.state or engine._state_shape()
        attention, shapes = state.model.transformer.layers.stacked.self_attn, {}
        for name in ("q_proj", "k_proj", "v_proj"):
            weight = getattr(attention, name).weight
            planned = hax.partitioning.sharding_for_axis(weight.axes)
            sharding = weight.array.sharding if engine.state else planned
            shard = sharding.shard_shape(weight.array.shape)
            shapes[name] = {axis.name: size for axis, size in zip(weight.axes, shard)}
        found.append({name: [s["kv_head"], s["embed"]] for name, s in shapes.items()})
print(json.dumps(found))
"""


def test_each_device_holds_its_share_of_the_kv_heads_and_of_the_width():
    # The model has 2 KV heads and a width of 16.
    cases = [
        ({"execution.mesh.tensor": 2}, [1, 4]),
        ({}, [2, 2]),
        ({"execution.mesh.data": 8}, [2, 16]),
        ({"execution.mesh.fsdp": 2}, [2, 8]),
    ]
    command = [sys.executable, "-c", SHARDS, json.dumps([mesh for mesh, _ in cases])]
    found = json.loads(call(command, ROOT / "tests", EIGHT).expect(0).out.splitlines()[-1])
    assert found == [dict.fromkeys(["q_proj", "k_proj", "v_proj"], shard) for _, shard in cases]


def test_all_three_at_once_change_a_result_by_rounding_alone(experiment, finished):
    mesh = sets({"execution.mesh.data": 2, "execution.mesh.tensor": 2})
    run = experiment(*mesh, env=EIGHT).run
    assert run["id"] == finished.outcome.run["id"] and "hf" in run["exports"]
    assert record(run["path"])["attempts"][0]["mesh"] == [2, 2, 2]
    assert_same_but_for_rounding(run["path"], finished.outcome.run["path"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"execution.mesh.tensor": 3}, "choose each from: 1, 2, 4, 8"),
        ({"execution.mesh.tensor": 4}, "must divide model.kv_heads (2)"),
        ({"execution.mesh.data": 2, "execution.mesh.fsdp": 2}, "does not suit 8 device(s)"),
        (
            {"train.batch_size": 8, "model.width": 20, "execution.mesh.fsdp": 8},
            "execution.mesh.fsdp to one of: 1, 2, 4",
        ),
        ({}, "Set it to 8"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(experiment, changes, message):
    assert message in experiment(*sets(changes), env=EIGHT, code=2).err
