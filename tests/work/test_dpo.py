"""DPO on the real Levanter, held against its own padded loss, TRL, transformers and PEFT."""

import itertools
import json
import math
from pathlib import Path

import haliax as hax
import jax
import numpy as np
import pytest
from levanter.data.text.preference import DpoExample
from levanter.dpo import dpo_loss
from levanter.models.lm_model import LmExample
from safetensors.numpy import load_file

import pinfold as pf
from benchmarks import dpo as beside_trl
from pinfold.data.batching.trees import TreeLayout
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.engines.engine import open_engine
from pinfold.engines.levanter.arrays import to_hugging_face
from pinfold.engines.sequence_metrics import mean_metrics
from pinfold.models.export import verify
from pinfold.models.export.adapter import peft_weights, split_adapter
from pinfold.models.export.writer import write_export
from pinfold.models.pretrained import check_shapes
from pinfold.objectives.base import objective_of
from support import tiny
from support.chat import TEMPLATE, dpo_run
from support.launching import Experiment, assert_same_but_for_rounding, curve, record, sets

pytestmark = pytest.mark.engine
LN2 = math.log(2)
FULL = {"dpo.lora": None}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    random = dpo_run(folder)
    base = tiny.write_model(random.override({"dpo": None}), folder / "base", seed=5)
    (folder / "base/generation_config.json").write_text(
        '{"eos_token_id": [1, 2], "top_k": 9, "do_sample": true}'
    )
    assert pf.pretrained(base) == random.model.resolved().replace(weights=base)
    return random.override({"model.weights": base, "schedule.warmup": 0})


@pytest.fixture(scope="module")
def tuned(run, tmp_path_factory):
    """An experiment whose one run trained without a break."""
    kept = {"checkpoints.keep": None, "checkpoints.export_every": 6}
    done = Experiment.create(tmp_path_factory.mktemp("tuned"), run.override(kept), "levanter")
    done.run = done().run
    return done


def train(run, steps=3):
    data = tiny.prepared(run)
    with open_engine(run) as engine:
        engine.initialize()
        rows = [engine.evaluate(data), *itertools.islice(engine.updates(data), steps)]
        return [*rows, engine.evaluate(data)]


def test_the_sheets_check_values(run):
    run = run.override({"dpo.beta": 0.1})
    metrics = mean_metrics(
        objective_of(run), "eval", [[-10, -14], [-7, -7]], [[-11, -12], [-7, -7]], [[3, 3]] * 2
    )
    assert metrics["eval/loss"] == pytest.approx((0.554355 + LN2) / 2, abs=1e-6)
    names = ("accuracy", "chosen_reward", "rejected_reward")
    assert [metrics[f"eval/dpo_{name}"] for name in names] == pytest.approx([0.5, 0.05, -0.1])


@pytest.mark.parametrize("kind", [{}, FULL])
def test_the_microbatch_a_live_reference_and_blocks_change_only_rounding(run, kind, monkeypatch):
    rows = train(run.override(kind))
    assert rows[0]["eval/loss"] == pytest.approx(LN2, abs=1e-6)
    assert (
        rows[1]["train/loss"] == pytest.approx(LN2, abs=1e-6) and rows[1]["train/grad_norm"] > 0.1
    )
    assert rows[0]["eval/dpo_accuracy"] == rows[1]["train/dpo_accuracy"] == 0
    assert rows[0]["eval/dpo_chosen_reward"] == pytest.approx(0, abs=1e-6)
    # As long rows go: through the flash kernel, and with their logits in blocks.
    monkeypatch.setattr("pinfold.engines.levanter.config.flash_block", lambda *_: 16)
    monkeypatch.setattr("pinfold.engines.levanter.scoring.LOGITS_AT_ONCE", 5)
    other = {"execution.microbatch": 1, "execution.live_reference": True}
    for ours, theirs in zip(rows, train(run.override(kind | other)), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)


def test_the_loss_is_levanters_on_padded_pairs_with_another_reference(run, tmp_path):
    """Also with each transcript as a document of its own, which is how TPU kernels get them."""
    other = tiny.write_model(
        run.override({"model.weights": None, "dpo": None}), tmp_path / "other", seed=6
    )
    run = run.override(FULL | {"dpo.reference": other})
    data = tiny.prepared(run)
    pairs = data.questions["validation"].read(range(7))

    def padded(rows, dtype):
        return hax.named(
            np.array([np.pad(r, (0, 32 - len(r))) for r in rows], dtype), ("batch", "position")
        )

    def side(number):
        options = [pair.options[number] for pair in pairs]
        return LmExample(
            padded([o.tokens for o in options], "i4"), padded([o.scored[1:] for o in options], "f4")
        )

    with open_engine(run) as engine:
        engine.initialize()
        example = DpoExample(side(0), side(1))
        _, theirs = hax.named_jit(dpo_loss)(
            engine.model, engine._reference_model, example, beta=0.3
        )
        expected = {f"eval/{name}": float(metric.value()) for name, metric in theirs.items()}
        assert abs(expected["eval/dpo_loss"] - LN2) > 0.01
        expected["eval/loss"] = expected["eval/dpo_loss"]
        expected["eval/dpo_near_ties"] = 0
        assert engine.evaluate(data) == pytest.approx(expected, rel=1e-4)
    with open_engine(run.override({"execution.live_reference": True})) as engine:
        engine.initialize()
        engine._scorer.layout = TreeLayout(1, 64, 3, shares=False)
        assert engine.evaluate(data) == pytest.approx(expected, rel=1e-4)


def test_an_adapter_starts_as_published_and_named_texts_are_reported_apart(run, tmp_path):
    texts = tiny.write_jsonl(tmp_path / "texts.jsonl", ["w1 w2 w3", "w4 w5"])
    run = run.override(
        {"dpo.lora": pf.Lora(rank=64, targets=("k", "down")), "data.texts.mine": texts}
    )
    run = run.override({"train.precision": "bfloat16"})
    with open_engine(run) as engine:
        engine.initialize()
        base, adapter = split_adapter(engine.hugging_face_weights())
        metrics = engine.evaluate(tiny.prepared(run))
    assert metrics["eval/loss"] == pytest.approx(LN2) and metrics["eval/texts/mine/loss"] > 3
    stored = load_file(Path(run.model.weights, "model.safetensors"))
    assert all(np.array_equal(base[name], stored[name]) for name in stored)
    assert sum(array.size for array in adapter.values()) == run.trained_parameters
    assert {name.split(".")[4] for name in adapter} == {"k_proj", "down_proj"}
    a, b = (adapter[f"model.layers.0.mlp.down_proj.lora_{side}.weight"] for side in "AB")
    assert (
        not b.any()
        and np.std(a) * 40**0.5 == pytest.approx(1, abs=0.06)
        and abs(a).max() <= 3 / 40**0.5
    )


def test_ten_steps_and_the_first_gradient_are_trls(run, tuned, tmp_path):
    start = tuned("export", "--step", 0).run["exports"]["hf-step-0"]["path"]
    beside_trl.sweep_with_trl(tmp_path, [run], Path(run.model.weights), Path(start))
    apart = beside_trl.disagreement(Path(tuned.run["path"]), tmp_path / "0")
    with open_engine(run) as engine:
        engine.initialize()
        next(engine.updates(tiny.prepared(run)))
        (adam,) = [s for s in engine.state.opt_state.adam.inner_state if hasattr(s, "mu")]
        gradient = jax.tree.map(lambda moment: moment / (1 - run.optimizer.beta1), adam.mu)
        _, ours = split_adapter(to_hugging_face(engine._models.joined(gradient, engine._frozen)))
    apart["gradient"] = beside_trl.distance(
        peft_weights(ours), load_file(tmp_path / "0/gradient.safetensors")
    )
    print(apart)
    assert max(apart.values()) < 1e-4


def test_a_run_evaluates_exports_and_learns(tuned):
    rows, exports = curve(tuned.run["path"]), tuned.run["exports"]
    assert [row["step"] for row in rows if "eval/loss" in row] == [0, 5, 10]
    assert rows[-1]["eval/dpo_accuracy"] > 0.8
    for name in ("hf", "hf-step-6"):
        folder = Path(exports[name]["path"])
        generation = json.loads((folder / "generation_config.json").read_text())
        assert (generation["eos_token_id"], generation["top_k"]) == ([1, 2, 31], 9)
        adapter = load_file(folder / "adapter/adapter_model.safetensors")
        assert adapter["base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"].any()
    errors = tuned("export", "--verify").run["exports"]["hf"]["logit_error"]
    assert len(errors) == 4 and "PEFT" in list(errors)[-1] and max(errors.values()) < 1e-5


GENERATE = """
import json, sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
turns = [{"role": "user", "content": "w1 w2"}]
prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(model.generate(**prompt, max_new_tokens=9, sequence_bias=[[[31], 1e3]])[0].tolist())
"""


def test_a_full_export_carries_the_training_template_and_stops_at_its_end_of_turn(run, tmp_path):
    template = TEMPLATE.replace("{{ bos_token }}", "w7")
    run = run.override(FULL | {"data.chat_template": template})
    data, tokenizer = tiny.prepared(run), Tokenizer.load(run.data.tokenizer)
    tokens = verify.probe_tokens(32, 32)
    with open_engine(run) as engine:
        engine.initialize()
        next(engine.updates(data))
        write_export(tmp_path, run, tokenizer, engine.hugging_face_weights())
        assert verify.check_read_back(tmp_path, tokenizer, tokens, engine.logits(tokens)) < 1e-5
    assert (tmp_path / "chat_template.jinja").read_text() == template
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["chat_template"] == template
    # The bias makes the model say its end of turn, and it would nine times if that did not stop it.
    done = verify.run_with_torch(tmp_path, verify.TRANSFORMERS[-1], "-c", GENERATE, str(tmp_path))
    assert json.loads(done.stdout or "null") == [10, 28, 4, 5, 31, 29, 31], done.stderr


def test_a_resumed_run_has_the_same_bits_and_a_sweep_shares_the_reference(tuned, tmp_path):
    store = ["--store", tmp_path]
    tuned(*store, "--stop-at", 4)
    resumed = tuned(*store).run
    assert resumed["weights_sha256"] == tuned.run["weights_sha256"]
    assert curve(resumed["path"]) == curve(tuned.run["path"])
    other = {"optimizer.lr": 0.02, "dpo.beta": 0.5, "data.seed": 1, "train.batch_size": 2}
    path = tuned(*store, *sets(other), "--stop-at", 1).run["path"]
    log = Path(path, "logs/attempt-1-rank-0.log").read_text()
    assert log.count("are in the cache") == 2 and "Computing the reference" not in log


def test_two_processes_agree_with_one(tuned, tmp_path):
    spread = tuned("--store", tmp_path, "--nodes", 2).run
    assert_same_but_for_rounding(spread["path"], tuned.run["path"])


def test_a_trained_adapter_is_the_reference_of_a_run_that_starts_from_it(tuned, tmp_path):
    flags = ["--store", tmp_path / "runs", "--set", f"train.init={tuned.run['path']}"]
    assert "another adapter" in tuned("plan", *flags, "--set", "dpo.lora.rank=2", code=2).err
    other = sets({"train.init.load": "state", "train.init.step": 3, "model.weights": None})
    assert "other weights under it" in tuned("plan", *flags, *other, code=2).err
    tuned(*flags, "--stop-at", 2)
    # Live, so that the resumed run must find its reference again, and no cache can.
    child = tuned(*flags, "--stop-at", 5, "--set", "execution.live_reference=true").run
    rows = curve(child["path"])
    assert rows[1]["train/loss"] == pytest.approx(LN2, abs=1e-6)
    start = pytest.approx(tuned.run["final"]["eval/dpo_margin_policy"], rel=1e-5)
    assert rows[0]["eval/dpo_margin_ref"] == start and rows[5]["eval/dpo_margin_ref"] == start
    assert len(record(child["path"])["attempts"]) == 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_hidden_layers": 3}, "It has model.layers=3"),
        ({"model_type": "gpt2"}, "has model_type gpt2"),
        ({"attention_bias": True}, "has attention_bias True"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "has rope_type yarn"),
    ],
)
def test_weights_that_do_not_suit_are_refused(run, tmp_path, config, message):
    theirs = json.loads(Path(run.model.weights, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(theirs | config))
    with pytest.raises(pf.InputError, match=message):
        check_shapes(run.override({"model.weights": str(tmp_path)}))


def test_a_base_that_was_replaced_is_not_merged_into(run, tuned):
    file = Path(run.model.weights, "generation_config.json")
    content = file.read_text()
    file.write_text("{}")
    try:
        assert (
            "not the one in the run's id" in tuned("export", "--only", tuned.run["id"], code=1).err
        )
    finally:
        file.write_text(content)
