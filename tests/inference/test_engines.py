"""Scoring and sampling on the real engines."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import pinfold as pf
from benchmarks.inference import MODEL
from benchmarks.snapshots import snapshot
from pinfold.engines.registry import RUNTIMES
from pinfold.models.export.reference import reference_logits
from pinfold.sampling import Sampler
from support import ROOT, chat, sampling
from support.launching import AS_USERS_RUN, Experiment, call, curve, on_both_engines
from support.pipeline import nodes
from support.scoring import rows_of, with_sets
from support.servers import need
from support.torch_environments import python_of, run_checks_of

pytestmark = pytest.mark.engine
BIGRAM = """
import equinox as eqx
import jax


class Bigram(eqx.Module):
    table: jax.Array
    head: jax.Array

    def __call__(self, tokens, segments, key):
        return jax.numpy.tanh(self.table[tokens])


def build(shape, key):
    return Bigram(*jax.random.normal(key, (2, shape.vocab_size, shape.width)))
"""
WRITER = """
import bigram
from pinfold.sampling import Sampler


def write(out, model):
    sampler = Sampler(model)
    [one] = sampler.sample(["w0"], max_tokens=5, temperature=1)
    [scored] = sampler.score([sampler.tokenizer.encode("w0").ids + one.tokens], layers=[-1])
    assert scored.hidden_states[-1].shape == (len(scored.tokens), 16)
    return {"sampled": sum(one.log_probs), "scored": sum(scored.log_probs)}
"""
ON_DEVICES = """
import json, sys, jax
from pinfold.sampling import Sampler

sampler = Sampler(sys.argv[1])
[one] = sampler.sample([[5, 6, 7]], temperature=1)
[scored] = sampler.score([[5, 6, 7]], layers=[3])
held = {str(device): 0 for device in jax.devices()}
for array in jax.live_arrays():
    for device in array.devices():
        held[str(device)] += array.nbytes
results = [one.tokens, one.log_probs, scored.log_probs, scored.hidden_states[3].tolist()]
print(json.dumps([results, list(held.values())]))
"""


def on_levanter(model, **settings):
    sampler = Sampler(model, **settings)
    assert type(sampler._loaded.runtime).__name__ == "LevanterRuntime"
    return sampler


@pytest.mark.parametrize("architecture", ["qwen3", "qwen2", "mistral", "olmo3"])
def test_levanter_scores_and_writes_as_a_plain_forward_pass_does(architecture, tmp_path):
    model = sampling.random_export(tmp_path, architecture)
    sampling.check_against_the_reference(on_levanter(model), model)


def test_on_levanter_no_bit_depends_on_the_batch_and_a_mask_is_obeyed(tmp_path):
    sampler = on_levanter(sampling.random_export(tmp_path, "qwen3"))
    sampling.check_no_bit_depends_on_the_batch(sampler)
    sampling.check_a_mask_is_obeyed(sampler)


def test_levanter_in_bfloat16(tmp_path):
    model = sampling.random_export(tmp_path, "qwen3", spread=0.1)
    sampling.check_bfloat16_is_near(on_levanter(model, dtype="bfloat16"), model)


def test_levanters_hidden_states_lead_from_the_embeddings_to_the_logits(tmp_path):
    model, text = sampling.random_export(tmp_path, "qwen3"), sampling.OPENING
    weights = load_file(model / "model.safetensors")
    states = on_levanter(model).score([text], layers=[0, 1, -1])[0].hidden_states
    assert (states[0] == weights["model.embed_tokens.weight"][text]).all()
    assert states[1].shape == states[0].shape and abs(states[1] - states[0]).max() > 1
    logits = states[-1] @ weights["lm_head.weight"].T
    assert logits == pytest.approx(reference_logits(model, np.array(text)), abs=1e-3)


def test_levanter_spreads_its_layers_over_devices_and_changes_no_bit(tmp_path):
    model = sampling.random_export(tmp_path, "olmo3")

    def on(devices):
        flags = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
        command = [sys.executable, "-c", ON_DEVICES, model]
        return json.loads(call(command, tmp_path, flags).expect(0).out)

    (alone, (whole,)), (spread, held) = on(1), on(3)
    assert spread == alone and len(alone[0]) > 3
    assert min(held) > 0.2 * whole and max(held) < 0.6 * whole


def test_a_jax_model_of_your_own_is_scored_and_sampled_by_every_kind_of_node(tmp_path):
    body = """
        own = {"jax": "bigram:build", "model": pf.Transformer(architecture="custom", **sizes)}
        run = tiny.override(own | {"train.steps": 4, "checkpoints.every": 2, "train.eval_every": 2})
        drawing = {"max_tokens": 5, "temperature": 1, "log_probs": True}
        return [
            pf.Evaluate(name="early", model=run, step=2, texts={"held": "validation.jsonl"}),
            pf.Sample(name="written", model=run, source="next.jsonl", **drawing),
            pf.Artifact(name="own", function="writer:write", inputs={"model": run}),
        ]
    """.replace("**sizes", "layers=1, width=16, mlp_width=16, heads=1, vocab_size=32")
    experiment = with_sets(tmp_path / "exp", body, "levanter")
    (experiment.folder / "bigram.py").write_text(BIGRAM)
    (experiment.folder / "writer.py").write_text(WRITER)
    made = nodes(experiment())
    losses = {row["step"]: row.get("eval/loss") for row in curve(made["tiny"]["path"])}
    assert made["early"]["final"]["eval/texts/held/loss"] == pytest.approx(losses[2], rel=1e-4)
    first = json.loads(Path(made["written"]["path"], "next.jsonl").read_text().splitlines()[0])
    totals = made["own"]["final"]
    assert sum(first["log_probs"]) == totals["sampled"] < 0
    assert totals["scored"] == pytest.approx(totals["sampled"], abs=1e-4)
    (experiment.folder / "bigram.py").write_text(BIGRAM.replace("tanh", "sin"))
    said = experiment.text("sample", "--model", made["tiny"]["path"], "--prompt", "w1", code=1)
    assert "bigram.py has changed since this model was trained" in said.out + said.err


def test_torch_on_transformers_families():
    run_checks_of("exp5000", "inference").expect(0)


def on_smollm(side, kind, folder, **order):
    (folder / "order.json").write_text(json.dumps(order | {"snapshot": str(snapshot(MODEL))}))
    python = python_of("exp5000") if side in ("torch", "theirs") else sys.executable
    command = [python, ROOT / "benchmarks/infer_once.py", side, kind, folder, MODEL]
    return json.loads(call(command, folder, AS_USERS_RUN).expect(0).out.splitlines()[-1])["found"]


def test_greedy_text_of_smollm2_is_that_of_transformers(tmp_path):
    prompts = ["The capital of France is", "def fibonacci(n):\n", "Tides are caused by the pull of"]
    order = {"prompts": prompts, "sampling": {"max_tokens": 16}}
    theirs = on_smollm("theirs", "samples", tmp_path, **order)
    assert "Paris" in theirs[0]
    need("llama-server")
    for engine in (*RUNTIMES, "llama.cpp"):
        assert on_smollm(engine, "samples", tmp_path, **order) == theirs


def test_choices_of_smollm2_agree_with_lm_evaluation_harness(tmp_path):
    lines = (ROOT / "experiments/exp5000/tasks/everyday.jsonl").read_text().splitlines(True)
    (tmp_path / "quiz.jsonl").write_text("".join(lines[:6]))
    theirs = np.array(on_smollm("theirs", "choices", tmp_path, shots=2, batch=4))
    for engine in RUNTIMES:
        assert on_smollm(engine, "choices", tmp_path, shots=2) == pytest.approx(theirs, abs=1e-4)


@on_both_engines
def test_a_checkpoint_of_an_adapter_is_scored_as_dpo_scored_it(tmp_path, framework):
    run = chat.dpo_run(tmp_path / "exp").override(
        {
            "data.train": pf.Source(path=str(tmp_path / "exp/pairs.jsonl"), ignore=["note"]),
            "train.steps": 2,
            "train.eval_every": 1,
            "checkpoints.every": 1,
            "checkpoints.keep": 2,
        }
    )
    experiment = Experiment.create(tmp_path / "exp", run, framework)
    trained = {row["step"]: row for row in curve(experiment().run["path"])}
    said = experiment("evaluate", "--all-steps", "--pairs", "held_out.jsonl")
    made = [one for one in nodes(said).values() if one.get("model")]
    margins = [[row["scores"]["margin"] for row in rows_of(m, "pairs/held_out")] for m in made]
    *_, first, last = margins
    gain = np.mean(np.subtract(last, first))
    expected = trained[2]["eval/dpo_margin_policy"] - trained[1]["eval/dpo_margin_policy"]
    assert gain == pytest.approx(expected, abs=1e-4) and abs(gain) > 1e-3
