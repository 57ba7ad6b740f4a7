"""Scoring and sampling on the real engines."""

import json
import sys

import numpy as np
import pytest

import pinfold as pf
from benchmarks.inference import MODEL
from benchmarks.snapshots import snapshot
from pinfold.data.sets.prompts import Prompt
from pinfold.data.tokens.questions import Option
from pinfold.engines.registry import RUNTIMES
from pinfold.inference.model import Model
from pinfold.inference.runtime import Loaded
from pinfold.models.export.reference import reference_logits
from pinfold.models.export.writer import write_export
from pinfold.spec.sampling import Sampling
from support import ROOT, chat, tiny
from support.launching import AS_USERS_RUN, Experiment, call, curve, on_both_engines
from support.pipeline import nodes
from support.scoring import rows_of
from support.torch_environments import python_of, run_checks_of

pytestmark = pytest.mark.engine
SHAPES = {
    "qwen3": {},
    "qwen2": {"rope_scaling": None, "tie_embeddings": True},
    "mistral": {"rope_scaling": None, "sliding_window": 5},
    "olmo3": {"rope_scaling": None, "sliding_window": 5, "layers": 4},
}


def random_export(run, architecture, folder):
    from pinfold.data.tokens.tokenizer import Tokenizer

    changes = {f"model.{k}": v for k, v in SHAPES[architecture].items()}
    run = run.override(changes | {"model.architecture": architecture, "train.seq_len": 256})
    run, draws = run.replace(model=run.model.resolved()), np.random.default_rng(0)
    weights = {
        name: draws.normal(len(one.shape) == 1, 0.4, one.shape).astype("f4")
        for name, one in run.inventory.parameters.items()
    }
    folder.mkdir()
    write_export(folder, run, Tokenizer.of(run.data), weights)
    return Loaded(Model(str(folder)), RUNTIMES["levanter"])


@pytest.mark.parametrize("architecture", SHAPES)
def test_levanter_scores_and_writes_as_a_plain_forward_pass_does(run, architecture, tmp_path):
    loaded = random_export(run, architecture, folder := tmp_path / "model")
    draws = np.random.default_rng(0)
    opening = draws.integers(3, 32, 150)
    rows = [np.r_[opening[:n], draws.integers(3, 32, 4)].astype("i4") for n in (150, 150, 70, 1)]
    options = [Option(row, np.arange(len(row)) >= len(row) - 4) for row in rows]
    for row, found in zip(rows, loaded.runtime.score(options), strict=True):
        logits = reference_logits(folder, row[:-1])[-4:]
        expected = (logits[range(4), row[-4:]] - np.logaddexp.reduce(logits, 1)).sum()
        assert found.log_prob == pytest.approx(expected, rel=1e-4)
    prompts = [Prompt("", tokens=row.tolist()) for row in rows]
    for prompt, (one,) in loaded.sample(prompts, Sampling(max_tokens=12)):
        logits = reference_logits(folder, np.array(prompt.tokens + one.tokens))
        assert one.tokens == logits[len(prompt.tokens) - 1 : -1].argmax(1).tolist()


def test_on_levanter_a_seed_gives_the_same_text_whatever_the_batch(run, tmp_path):
    loaded = random_export(run, "qwen3", tmp_path / "model")
    prompts = list(map(Prompt, dict.fromkeys(tiny.sentences(40, seed=0, longest=70))))
    sampling = Sampling(max_tokens=8, temperature=1, top_p=0.9, seed=3)

    def texts(chosen):
        return [one.text for _, (one,) in loaded.sample(chosen, sampling)]

    together = texts(prompts)
    assert texts(prompts[::-1]) == together[::-1] and len(set(together)) > 30
    assert [text for one in prompts[:3] for text in texts([one])] == together[:3]


def test_torch_on_transformers_families():
    run_checks_of("exp5000", "inference").expect(0)


def on_smollm(side, kind, folder, **order):
    (folder / "order.json").write_text(json.dumps(order | {"snapshot": str(snapshot(MODEL))}))
    python = sys.executable if side == "levanter" else python_of("exp5000")
    command = [python, ROOT / "benchmarks/infer_once.py", side, kind, folder, MODEL]
    return json.loads(call(command, folder, AS_USERS_RUN).expect(0).out.splitlines()[-1])["found"]


def test_greedy_text_of_smollm2_is_that_of_transformers(tmp_path):
    prompts = ["The capital of France is", "def fibonacci(n):\n", "Tides are caused by the pull of"]
    order = {"prompts": prompts, "sampling": {"max_tokens": 16}}
    theirs = on_smollm("theirs", "samples", tmp_path, **order)
    assert "Paris" in theirs[0]
    for engine in RUNTIMES:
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
