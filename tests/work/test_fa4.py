import json
import sys

import pytest

import pinfold as pf
from pinfold.engines.engine import open_engine
from pinfold.preflight.kernels import attention_kernel, kernel_problem
from pinfold.project.locks.lock import Lock
from pinfold.project.packages.installing import locked_environment
from pinfold.project.pins.checkout import Checkout
from support import ROOT
from support.cpu_fa4 import pretend_gpu
from support.launching import call

pytestmark = pytest.mark.engine
SUITED = {"model.head_size": 64, "train.seq_len": 128, "train.precision": "bfloat16"}
ON_FOUR_DEVICES = """
import json, sys
from support.cpu_fa4 import pretend_gpu
from support.tiny import prepared, tiny_run
from pinfold.engines.engine import open_engine

run = tiny_run(sys.argv[1]).override(json.loads(sys.argv[2]))
found = {}
for asked in ("auto", "vanilla"):
    with pretend_gpu() as seen, open_engine(run.override({"execution.attention": asked})) as engine:
        seen.clear()
        engine.initialize()
        step = dict(next(engine.updates(prepared(run))))
        found[engine.describe()["attention"]] = [step, sorted(set(seen))]
print(json.dumps(found))
"""


def test_it_gives_plain_attentions_step_on_a_mesh_with_a_window_and_padding(run, tmp_path):
    olmo = {"model.architecture": "olmo3", "model.rope_scaling": None, "model.sliding_window": 5}
    changes = SUITED | olmo | {"execution.mesh.tensor": 2, "train.count_padding": True}
    command = [sys.executable, "-c", ON_FOUR_DEVICES, tmp_path, json.dumps(changes)]
    four = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    found = json.loads(call(command, ROOT / "tests", four).expect(0).out.splitlines()[-1])
    # Each device has two of the four rows, and two of the four heads.
    assert found["fa4"][1] == [[2, 128, 2, 64]] and found["vanilla"][1] == []
    assert found["fa4"][0] == pytest.approx(found["vanilla"][0], rel=5e-3)


def test_a_kernel_that_crosses_documents_is_never_trained_with(run):
    run = run.override(SUITED)
    with pretend_gpu(crosses_documents=True):
        with open_engine(run) as engine:
            assert engine.describe()["attention"] == "jax_flash"
        asked = run.override({"execution.attention": "fa4"})
        with pytest.raises(pf.PinfoldError, match="off plain attention"), open_engine(asked):
            pass


@pytest.mark.parametrize(
    "change",
    [
        {"train.precision": "float32"},
        {"model.head_size": 8},
        {"train.seq_len": 100},
        {"dpo.beta": 0.1},
    ],
)
def test_auto_takes_it_only_where_it_suits_the_run(run, change):
    run = run.override(SUITED)
    assert attention_kernel(run, "gpu", ["flash-attn-4"]) == "fa4"
    assert attention_kernel(run, "gpu", []) == attention_kernel(run, "cpu", []) == "jax_flash"
    assert attention_kernel(run.override(change), "gpu", ["flash-attn-4"]) == "jax_flash"
    assert "needs bfloat16" in kernel_problem(
        run.override(change | {"execution.attention": "fa4"}), "gpu"
    )


COMPILE_FOR_AN_H100 = """
from unittest import mock
import jax
from levanter.grug.attention import _fa4_cute
from pinfold.engines.levanter import fa4

_fa4_cute.gpu_compute_capability = lambda: 90
_fa4_cute.jax = mock.Mock(wraps=jax, default_backend=lambda: "gpu", Array=jax.Array)
for group, size in ((4, 64), (1, 128)):
    query = jax.ShapeDtypeStruct((1, 8192, 11, group, size), "bfloat16")
    key = jax.ShapeDtypeStruct((1, 8192, 11, size), "bfloat16")
    step = jax.value_and_grad(lambda *x: fa4._kernel(*x, None).astype(float).sum(), (0, 1, 2))
    traced = jax.jit(step).trace(query, key, key, jax.ShapeDtypeStruct((1, 8192), "int32"))
    print(traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @CuteDSL"))
"""


def test_the_locked_gpu_extra_compiles_both_passes_for_an_h100():
    folder = ROOT / "experiments/exp108"
    wheel = Checkout.find(str(folder)).harness_wheel([])
    harness = (wheel.name, wheel.read_bytes())
    python = locked_environment(Lock.read(folder), [harness], "gpu", [], folder)
    target = {"CUTE_DSL_ARCH": "sm_90a", "FLASH_ATTENTION_ARCH": "sm_90"}
    done = call([python, "-c", COMPILE_FOR_AN_H100], folder, target)
    assert done.code == 0, done.err
    assert [int(count) >= 2 for count in done.out.split()[-2:]] == [True, True]
