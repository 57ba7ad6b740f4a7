"""Distillation on a corpus and on the student's own samples."""

import json
from pathlib import Path

import numpy as np
import pytest

import pinfold as pf
from pinfold.data.batching.rows import Order, documents_in, read_addresses
from pinfold.models.export.reference import reference_logits
from support import chat, tiny
from support.launching import Experiment, curve, on_both_engines
from support.repos import replace_in
from support.rl import rl_run

WITH_A_TEACHER = """
import pinfold as pf

def with_a_teacher(scale: str, tokenizer: str = "tokenizer", length: int = 32):
    students = runs(scale)
    changes = {"name": "teacher", "data.tokenizer": tokenizer, "train.seq_len": length}
    teacher = students[0].override(changes)
    return [student.replace(distill=teacher) for student in students]

launch(with_a_teacher)
"""


@pytest.fixture
def teacher(trained_once):
    """A model of the tests' language that is wider and deeper than its students."""
    options = ("--set", "model.width=32", "--deep", "--set", "train.steps=40")
    return trained_once("levanter", *options).outcome.run["exports"]["hf"]["path"]


def log_softmax(model, tokens):
    logits = reference_logits(Path(model), tokens).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, 1, keepdims=True)


def first_loss(run, student, teacher, top_k, weight):
    """The loss of a run's first batch, from the forward pass that verifies exports."""
    data = tiny.prepared(run)
    order = Order(run, {"train": data.packed["train"].rows})
    rows = read_addresses(data.packed, list(map(order.at, range(run.train.batch_size))), 0)
    losses = []
    for document in (document for row in rows for document in documents_in(row)):
        ours, theirs = (log_softmax(model, document.tokens[:-1]) for model in (student, teacher))
        for place in np.flatnonzero(document.scored[1:]):
            top = np.argsort(-theirs[place])[:top_k]
            q, p = (np.exp(side[place][top]) for side in (ours, theirs))
            q, p = np.append(q, 1 - q.sum()), np.append(p, 1 - p.sum())
            plain = -ours[place][document.tokens[place + 1]]
            losses.append(weight * (p * np.log(p / q)).sum() + (1 - weight) * plain)
    return np.mean(losses)


def logs_of(run):
    return "".join(file.read_text() for file in Path(run["path"], "logs").iterdir())


@on_both_engines
def test_a_sweep_on_two_ranks_asks_its_teacher_once_and_has_the_right_loss(
    tmp_path, framework, teacher
):
    tiny.write_data(folder := tmp_path / "exp")
    student = tiny.write_model(tiny.tiny_run(folder), tmp_path / "student")
    distill = pf.Distill(teacher=teacher, top_k=5, weight=0.75)
    run = tiny.tiny_run(folder).replace(model=pf.pretrained(student), distill=distill)
    experiment = Experiment.create(folder, run, framework)
    first = experiment("--nodes", 2).run
    second = experiment("--rates", 0.02, "--set", "train.seed=1").run
    assert "Computing the teacher's" in logs_of(first)
    assert "Computing the teacher's" not in logs_of(second)
    rows = curve(first["path"])
    expected = first_loss(run, student, teacher, 5, 0.75)
    assert rows[0]["train/loss"] == pytest.approx(expected, rel=1e-5)
    assert rows[-1]["train/loss"] < rows[0]["train/loss"] and rows[-1]["eval/loss"] < 3.4


@pytest.mark.engine
def test_on_chats_only_replies_count_and_a_short_run_has_its_teacher_score_as_it_goes(tmp_path):
    run = chat.dpo_run(folder := tmp_path / "exp").replace(dpo=None)
    teacher, student = (tiny.write_model(run, tmp_path / str(seed), seed) for seed in (1, 2))
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in chat.pairs(60, 0)]
    changes = {"data.train": chat.write_rows(folder / "chats.jsonl", rows), "data.validation": None}
    changes |= {"model": pf.pretrained(student), "sft": pf.Sft(), "train.steps": 1}
    run = run.override(changes | {"distill": pf.Distill(teacher=teacher, top_k=8)})
    done = Experiment.create(folder, run, "levanter")().run
    expected = first_loss(run, student, teacher, 8, 1)
    assert done["final"]["train/loss"] == pytest.approx(expected, rel=1e-5)
    assert "teacher's" not in logs_of(done)


@on_both_engines
def test_on_its_own_samples_a_tokens_advantage_is_the_teachers_gain(tmp_path, framework, teacher):
    folder = tmp_path / "exp"
    tiny.write_data(folder)
    changes = {"data.tokenizer": str(folder / "tokenizer"), "distill": teacher, "rl.reward": None}
    run = rl_run(folder, **changes, **{"rl.group_size": 32, "train.evaluations": 2})
    student = tiny.write_model(run.replace(rl=None, distill=None), tmp_path / "student")
    launched = Experiment.create(folder, run.replace(model=pf.pretrained(student)), framework)()
    done, (ranked,) = launched.run, launched.json["ranking"]
    assert ranked["eval/teacher_kl"]["mean"] == done["final"]["eval/teacher_kl"]
    first = pf.load_rollouts(done["path"]).iloc[0]
    prompt = [3 + tiny.WORDS.index(word) for word in first.prompt.split()]
    tokens = np.array([*prompt, *first.tokens])
    gains = log_softmax(teacher, tokens[:-1]) - log_softmax(student, tokens[:-1])
    own = gains[np.arange(len(tokens) - 1), tokens[1:]][len(prompt) - 1 :]
    assert first.advantage == pytest.approx(own.mean(), abs=1e-4)
    rows = curve(done["path"])
    assert rows[-1]["eval/teacher_kl"] < rows[0]["eval/teacher_kl"]


def test_plan_refuses_another_tokenizer_even_before_the_teacher_is_trained(experiment, finished):
    tiny.write_tokenizer(experiment.folder / "other", tiny.WORDS[::-1])
    export = finished.outcome.run["exports"]["hf"]["path"]
    options = ("--set", f"distill={export}")
    assert "teacher" in experiment("plan", *options).run["memory"]
    refused = experiment.text("plan", *options, "--set", "data.tokenizer=other", code=2).err
    assert "different tokenizers: token 3 is 'w28' in the run's, and 'w0' in that of" in refused

    padded = ("--set", "model.vocab_size=40", "--set", "rl.group_size=1")
    assert "can score only 32" in experiment.text("plan", *options, *padded, code=2).err

    replace_in(experiment.folder / "launch.py", "launch(runs)", WITH_A_TEACHER)
    assert "teacher" in json.dumps([run["waits_for"] for run in experiment("plan").runs])
    assert "teacher, has 16 positions" in experiment.text("plan", "--length", 16, code=2).err
    assert "different tokenizers" in experiment.text("plan", "--tokenizer", "other", code=2).err
