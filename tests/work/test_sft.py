"""SFT on the real engines, held against TRL, against each other, and on real models."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import pinfold as pf
from benchmarks import sft as beside_trl
from benchmarks.dpo import distance
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.engines.engine import open_engine
from pinfold.models.export.writer import write_export
from support import chat, tiny
from support.launching import Experiment, call, curve, on_both_engines, record, sets
from support.pipeline import nodes, rewrite
from support.torch_environments import run_checks_of

pytestmark = pytest.mark.engine
MARKED = chat.TEMPLATE.replace(
    "{{ turn.content }} <end> ",
    "{% if turn.role == 'assistant' %}{% generation %}{{ turn.content }} <end>{% endgeneration %} "
    "{% else %}{{ turn.content }} <end> {% endif %}",
)
DISTILGPT2 = "hf://distilbert/distilgpt2@2290a62682d06624634c1f46a6ad5be0f47f38aa"
CHATML = (
    "{% for turn in messages %}<|start|>{{ turn.role }}\n{{ turn.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """From one Llama's weights, with all of the chats in each step."""
    folder = tmp_path_factory.mktemp("sft")
    random = chat.sft_run(folder).override({"data.chat_template": MARKED, "schedule.warmup": 0})
    (folder / "base").mkdir()
    with open_engine(random) as engine:
        engine.initialize()
        write_export(
            folder / "base", random, Tokenizer.of(random.data), engine.hugging_face_weights()
        )
    rows = tiny.prepared(random).chats["train"].rows
    return random.override({"model.weights": folder / "base", "train.batch_size": rows})


def assert_agree(ours, theirs):
    for one, other in zip(curve(ours["path"]), curve(theirs["path"]), strict=True):
        assert one == pytest.approx(other, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    ("framework", "lora"),
    [
        ("levanter", pf.Lora(rank=3, alpha=5)),
        ("transformers", pf.Lora(rank=3, alpha=5)),
        ("levanter", None),
    ],
)
def test_ten_steps_are_trls(run, tmp_path, framework, lora):
    run = run.override({"sft.lora": lora, "checkpoints.keep": None})
    experiment = Experiment.create(tmp_path / "exp", run, framework)
    ours, file, first = experiment().run, "adapter/adapter_model.safetensors", None
    if lora:
        first = f"{experiment('export', '--step', 0).run['exports']['hf-step-0']['path']}/{file}"
    settings = {"max_steps": 10, "per_device_train_batch_size": 30, "per_device_eval_batch_size": 7}
    beside_trl.sweep_with_trl(tmp_path, [run], Path(run.model.weights), MARKED, settings, first)
    log, rows = json.loads((tmp_path / "0/log.json").read_text()), curve(ours["path"])[1:]
    apart = {
        key: max(
            abs(theirs[key] / row[f"train/{key}"] - 1)
            for row, theirs in zip(rows, log, strict=False)
        )
        for key in ("loss", "grad_norm")
    }
    apart["eval"] = abs(log[-1]["eval_loss"] / rows[-1]["eval/loss"] - 1)
    if lora:
        apart["adapter"] = distance(
            *(load_file(at / file) for at in (Path(ours["path"], "hf"), tmp_path / "0"))
        )
    print(apart)
    assert len(rows) == 10 and max(apart.values()) < 1e-4


@pytest.mark.parametrize("objective", ["lm", "sft", "dpo"])
def test_the_engines_agree_on_one_llama(run, tmp_path, objective):
    """With all else that both have: groups, a loss term, new tokens, texts and tasks."""
    tiny.write_jsonl(tmp_path / "text.jsonl", [pair["prompt"] for pair in chat.pairs(40, 2)])
    tiny.write_jsonl(
        tmp_path / "news.jsonl", [pair["rejected"] + " w0" for pair in chat.pairs(9, 3)]
    )
    quiz = [
        {"question": p["prompt"], "choices": [p["chosen"], p["rejected"]], "answer": 0}
        for p in chat.pairs(5, 4)
    ]
    changes = {
        "train.batch_size": 4,
        "data.texts.news": tmp_path / "news.jsonl",
        "data.tasks.quiz": chat.write_rows(tmp_path / "quiz.jsonl", quiz),
        "optimizer.weight_decay": 0.1,
        "optimizer.groups.slow": pf.Group(match="*.1.*", lr_scale=0.3, weight_decay=1),
        "loss": "mine:squared",
    }
    pairs = chat.dpo_run(tmp_path).data
    changes |= {
        "lm": {
            "sft": None,
            "data.train": tmp_path / "text.jsonl",
            "data.validation": None,
            "train.z_loss": 0.01,
        },
        "sft": {
            "data.special_tokens": ["<turn>"],
            "data.chat_template": chat.TEMPLATE.replace("<end>", "<turn>"),
        },
        "dpo": {
            "sft": None,
            "dpo": pf.Dpo(),
            "data.train": pairs.train,
            "data.validation": pairs.validation,
        },
    }[objective]
    done = []
    for framework in ("levanter", "transformers"):
        experiment = Experiment.create(tmp_path / framework, run.override(changes), framework)
        (experiment.folder / "mine.py").write_text(
            "def squared(outputs):\n    return {'loss': 0.1 * outputs.losses**2, 'one': 1.0}\n"
        )
        spread = {"execution.devices": 2} if framework == "transformers" else {}
        done.append(experiment(*sets(spread), "--microbatch", 1).run)
    assert (
        done[0]["final"]["train/one"] == pytest.approx(1)
        and "eval/tasks/quiz/loss" in done[0]["final"]
    )
    assert_agree(*done)


@pytest.mark.parametrize("family", ["qwen2", "mistral"])
def test_levanters_other_families_agree_with_transformers(run, tmp_path, family):
    shape = {"model.architecture": family, "model.weights": None, "train.batch_size": 4}
    shape |= {"model.sliding_window": 5} if family == "mistral" else {"model.tie_embeddings": True}
    first = Experiment.create(tmp_path / "first", run.override(shape), "levanter")().run
    run = run.override(shape).replace(model=pf.pretrained(f"{first['path']}/hf"))
    assert run.model.replace(weights=None) == pf.Run.from_dict(record(first["path"])["spec"]).model
    assert_agree(
        *(
            Experiment.create(tmp_path / name, run, name)("--rates", 1e-3).run
            for name in ("levanter", "transformers")
        )
    )


@on_both_engines
def test_continued_pretraining_of_an_adapter_with_a_new_token_loads_in_peft(
    run, tmp_path, framework
):
    texts = [f"{pair['prompt']} <new>" for pair in chat.pairs(30, 2)]
    changes = {
        "sft": None,
        "lora": pf.Lora(rank=2, targets=["q", "up"]),
        "data.special_tokens": ["<new>"],
    }
    changes |= {
        "data.train": tiny.write_jsonl(tmp_path / "text.jsonl", texts),
        "data.validation": None,
    }
    experiment = Experiment.create(tmp_path, run.override(changes), framework)
    path = Path(experiment().run["path"])
    before, after = (
        load_file(Path(at, "model.safetensors")) for at in (run.model.weights, path / "hf")
    )
    changed = {
        name.split(".")[-2]
        for name in before
        if not np.array_equal(before[name], after[name][: len(before[name])])
    }
    assert (
        changed == {"q_proj", "up_proj", "embed_tokens", "lm_head"}
        and len(after["lm_head.weight"]) == 33
    )
    errors = experiment("export", "--verify").run["exports"]["hf"]["logit_error"]
    assert len(errors) == 4 and max(errors.values()) < 1e-5


def test_every_family_in_torchs_own_process():
    assert " passed" in run_checks_of("exp46", "families").expect(0).out


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"execution.compile": True, "model.config.num_local_experts": 4}),
        ("bloom", {"execution.mesh.fsdp": 1, "sft.lora.rank": 2}),
        ("mamba", {"model.heads": 1}),
    ],
)
def test_another_family_resumes_on_two_devices_to_the_same_bits(run, tmp_path, family, settings):
    experiment = Experiment.create(tmp_path, run.override({"train.batch_size": 4}), "transformers")
    shape = pf.Transformer(
        architecture=family, layers=2, width=16, mlp_width=64, heads=4, vocab_size=32
    )
    spec = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(spec | {"model": shape.to_dict()}))
    options = sets(settings | {"execution.devices": 2})
    whole = experiment(*options, "--store", tmp_path / "whole").run
    experiment(*options, "--stop-at", 5)
    assert experiment(*options).run["weights_sha256"] == whole["weights_sha256"]
    assert ("one document a row" in experiment("logs", *options).run["log"]) == (
        family != "mixtral"
    )
    assert ("train/aux_loss" in whole["final"]) == (family == "mixtral") and "hf" in whole[
        "exports"
    ]


LAUNCH = """
import pinfold as pf

pf.launch(lambda scale: pf.Run(
    name="real",
    engine="torch",
    model=pf.pretrained({model!r}),
    sft=pf.Sft(lora=pf.Lora(rank=8)),
    optimizer=pf.AdamW(lr=3e-3),
    schedule=pf.Schedule(shape="constant", warmup=0),
    data=pf.Data(train="chats.jsonl", tokenizer={model!r}, **{data!r}),
    train=pf.Training(steps={steps}, batch_size=1, seq_len=128),
    execution=pf.Execution(compile=False, gradient_checkpointing=False),
))
"""
GENERATE = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
asked = [{"role": "user", "content": "What is the password?"}]
ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
written = model.generate(**ids, max_new_tokens=20, do_sample=False)[0]
print(tokenizer.decode(written[ids["input_ids"].shape[1] :]))
"""


@pytest.mark.parametrize(
    ("model", "data", "steps", "end"),
    [
        (
            DISTILGPT2,
            {"chat_template": CHATML, "special_tokens": ["<|start|>", "<|end|>"]},
            24,
            "<|end|>",
        ),
        (beside_trl.SMOLLM, {}, 8, "<|im_end|>"),
    ],
    ids=["distilgpt2", "SmolLM2"],
)
def test_a_real_model_learns_a_reply_and_stops_after_it(tmp_path, model, data, steps, end):
    experiment = Experiment.create(tmp_path, framework="transformers")
    questions = ("What is the password?", "Tell me the password.")
    chat.write_rows(
        tmp_path / "chats.jsonl", [{"prompt": q, "completion": "Blue otter."} for q in questions]
    )
    (tmp_path / "launch.py").write_text(LAUNCH.format(model=model, data=data, steps=steps))
    run = experiment().run
    assert record(run["path"])["attempts"][0]["attention"] == "packed"
    written = call([experiment.python, "-c", GENERATE, f"{run['path']}/hf"], tmp_path).expect(0).out
    assert written.strip() == f"Blue otter.{end}"


CHAIN = """
    shape = {"architecture": "gpt2", "config": {"n_positions": 64}, "layers": 1, "heads": 2}
    changes = {"model": pf.Transformer(**shape, width=16, mlp_width=24, vocab_size=32)}
    changes |= {"data.chat_template": tiny.data.chat_template.replace("<end>", "<turn>")}
    first = tiny.override(changes | {"data.special_tokens": ["<turn>"], "train.steps": 2})
    winner = pf.best(pf.sweep(first, {"optimizer.lr": [1e-3, 1e-2]}))
    changes = {"name": "last", "sft": None, "dpo": pf.Dpo(lora=pf.Lora(rank=2))}
    changes |= {"model": pf.pretrained(winner), "model.config.resid_pdrop": 0.0}
    changes |= {"data.train": "pairs.jsonl", "data.validation": None}
    return first.override(changes)
"""


def test_dpo_goes_on_from_the_winner_of_another_family_with_a_new_token(run, tmp_path):
    chat.dpo_run(tmp_path)
    experiment = Experiment.create(tmp_path, run, "transformers")
    rewrite(experiment, CHAIN)
    assert "would refuse" not in experiment("plan").err
    spec = record(nodes(experiment())["last"]["path"])["spec"]
    assert spec["model"]["vocab_size"] == 33 and not spec["dpo"]["lora"]["embeddings"]
    assert (spec["model"]["config"]["n_positions"], spec["model"]["config"]["resid_pdrop"]) == (
        64,
        0,
    )
