"""Reinforcement learning through the launcher. Policy runs on the NumPy engine."""

import json
import os
import signal
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest

import pinfold as pf
from pinfold.objectives.rl.prompts import RunPrompter
from support import chat, tiny
from support.launching import (
    LEVANTER,
    TRANSFORMERS,
    curve,
    finish,
    is_alive,
    on_both_engines,
    record,
    sets,
    wait_for,
)
from support.repos import pinfold, replace_in
from support.rl import rl_experiment, rl_run

on_every_engine = pytest.mark.parametrize("framework", ["numpy", LEVANTER, TRANSFORMERS])
REUSING = {
    "rl.reward": "mine:noisy",
    "rl.updates": 4,
    "rl.kl": 0.01,
    "rl.temperature": 0.8,
    "train.eval_every": 12,
}
"""These settings take several steps on each sampled batch, so that a run which saves a checkpoint
every 3 steps usually has to resume in the middle of one."""
QUICK_TO_LEARN = {"rl.group_size": 16, "train.evaluations": 2}


def outcome_of(run):
    rollouts = {file.name: file.read_text() for file in Path(run["path"], "rollouts").iterdir()}
    return run["weights_sha256"], curve(run["path"]), rollouts


def bad_reward(how, **options):
    return {"rl.reward": pf.Reward(function="mine:bad", options={"how": how, **options})}


@on_every_engine
def test_it_gives_the_same_bits_when_stopped_or_killed_inside_a_batch(tmp_path, framework, hooks):
    experiment = rl_experiment(tmp_path / "exp", framework, **REUSING)
    whole = experiment("--store", "unbroken").run
    steps = [row for row in curve(whole["path"]) if row["step"]]
    # The trainer applies the sampler's temperature, and its reference starts as the model itself.
    assert max(row["train/sampler_gap"] for row in steps) < 1e-5 and steps[0]["train/kl"] < 1e-10
    assert [row["train/clipped"] > 0 for row in steps[::4]] == [False] * 3
    assert any(row["train/clipped"] for row in steps)

    assert experiment("--stop-at", 2).run["state"] == "stopped"
    hooks.hold(5)
    launcher = experiment.start(env=hooks.env)
    hooks.await_held()
    worker = psutil.Process(record(experiment.path())["attempts"][-1]["pid"])
    (rewards,) = (
        p.pid for p in worker.children() if "pinfold.objectives.rl.serving" in p.cmdline()
    )
    os.kill(worker.pid, signal.SIGKILL)
    finish(launcher, code=1)
    wait_for(lambda: not is_alive(rewards), seconds=30)
    resumed = experiment().run
    assert [attempt["start_step"] for attempt in record(resumed["path"])["attempts"]] == [0, 2, 6]
    assert outcome_of(resumed) == outcome_of(whole)


@on_both_engines
def test_two_ranks_with_lora_and_tool_calls_agree_with_one_and_resume(tmp_path, framework):
    rewards = {"low": "mine:low_words", "tool": pf.Reward(function="mine:tool_was_used", weight=0)}
    changes = {"rl.reward": None, "rl.rewards": rewards, "rl.rollout": "mine:two_calls"}
    changes |= {"rl.max_tokens": 4, "rl.updates": 2, "rl.lora": pf.Lora(rank=2), "train.steps": 4}
    changes |= {"rl.loss": "gspo", "rl.clip": 0.2, "rl.clip_high": 0.2, "execution.microbatch": 1}
    experiment = rl_experiment(tmp_path / "exp", framework, **changes)
    alone = experiment("--store", "alone").run
    assert experiment("--nodes", 2, "--stop-at", 3).run["state"] == "stopped"
    together = experiment("--nodes", 2).run
    for one, other in zip(*(curve(run["path"]) for run in (alone, together)), strict=True):
        assert one == pytest.approx(other, rel=1e-3, abs=1e-5)
    stored = pf.load_rollouts(together["path"])
    assert all("w20 w21" in whole for whole in stored.transcript) and set(stored.turns) == {3}
    assert all(len(text.split()) <= 4 for text in stored.text)
    assert together["final"]["train/tool_reward"] == 3 and together["final"]["train/kl"] > 1e-6


@pytest.mark.engine
def test_split_tensors_in_bfloat16_sample_what_they_train(tmp_path):
    changes = {"train.steps": 3, "train.precision": "bfloat16"}
    experiment = rl_experiment(tmp_path / "exp", "transformers", **changes)
    placing = {"execution.devices": 2, "execution.mesh.tensor": 2, "execution.loss_kernel": "fused"}
    run = experiment(*sets(placing)).run
    assert 0 < run["final"]["train/sampler_gap"] < 0.01 and run["final"]["train/grad_norm"] > 0


@pytest.mark.engine
def test_a_family_that_only_transformers_has_is_sampled_as_it_is_trained(tmp_path):
    sizes = {"layers": 2, "width": 16, "mlp_width": 32, "heads": 2, "vocab_size": 32}
    changes = {"engine": "torch", "model": pf.Transformer(architecture="gpt2", **sizes)}
    changes |= {"train.steps": 3, "lora": pf.Lora(rank=2, embeddings=True)}
    final = rl_experiment(tmp_path / "exp", "transformers", **changes)().run["final"]
    assert final["train/sampler_gap"] < 1e-5 < final["train/kl"]


@pytest.mark.engine
def test_a_reward_may_use_another_model(tmp_path):
    run = rl_run(tmp_path / "exp", **{"train.steps": 2, "data.validation": None})
    model = tiny.write_model(run.replace(rl=None), tmp_path / "model")
    reward = pf.Reward(function="mine:liked_by", inputs={"model": model})
    experiment = rl_experiment(tmp_path / "exp", "levanter", run.override({"rl.reward": reward}))
    table = pf.load_rollouts(experiment().run["path"])
    from pinfold.sampling import Sampler

    (scored,) = Sampler(model).score([[3, *table.tokens[0]]])
    assert table.reward[0] == pytest.approx(sum(scored.log_probs))


def test_several_rewards_are_weighted_logged_apart_and_stored(tmp_path):
    rewards = {
        "low": "mine:low_words",
        "short": pf.Reward(function="mine:length", weight=-0.1),
        "variety": pf.Reward(function="mine:variety", per="group", weight=0.5),
        "zeros": pf.Reward(function="mine:low_pieces", per="token", weight=2),
        "words": pf.Reward(function="mine:counted_by_a_tool", tools=["wc"], weight=0),
    }
    changes = {"rl.reward": None, "rl.rewards": rewards, "train.steps": 2, "data.validation": None}
    run = rl_experiment(tmp_path, **changes)().run
    table = pf.load_rollouts(run["path"])
    assert len(table) == 2 * 4 * 4 and list(table.step.unique()) == [1, 2]
    assert list(table.short_reward) == list(map(len, table.tokens))
    assert list(table.zeros_reward) == [tokens.count(3) for tokens in table.tokens]
    assert list(table.words_reward) == [len(text.split()) for text in table.text]
    weighted = table.low_reward - table.short_reward / 10 + table.variety_reward / 2
    assert list(table.reward) == pytest.approx(list(weighted + 2 * table.zeros_reward))
    last = table[table.step == 2]
    for name in ("reward", "low_reward", "zeros_reward"):
        assert run["final"][f"train/{name}"] == pytest.approx(last[name].mean())
    assert run["final"]["train/cut"] == last.is_cut.mean()
    assert run["final"]["train/length"] == last.short_reward.mean()


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "ZeroDivisionError"),
        ("nan", "It returned nan"),
        ("none", "It returned None"),
        ("hang", "had not returned after 1 seconds"),
        ("die", "Its process died"),
        ("exit", "SystemExit"),
    ],
)
def test_a_reward_that_fails_stops_the_run_and_shows_the_sample(tmp_path, how, message):
    timeout = 1 if how == "hang" else 300
    run = rl_run(tmp_path, **bad_reward(how), **{"rl.timeout": timeout, "data.validation": None})
    # The trial's samples are no longer than their prompts, so it passes.
    rows = [{"prompt": f"w{number}", "bad_from": 5} for number in range(8)]
    chat.write_rows(tmp_path / "prompts.jsonl", rows)
    failed = rl_experiment(tmp_path, run=run)(code=1).run
    assert failed["state"] == "failed" and failed["step"] == 0 and message in failed["message"]
    sample, prompt = failed["message"].partition("The sample is ")[2].split(", for prompt ")
    assert (
        len(sample.split()) >= 5 and "'w" in prompt and "rl.reward (mine:bad)" in failed["message"]
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (bad_reward("raise"), "mine.py, line "),
        ({"rl.reward": "mine:tool_was_used"}, "KeyError: 'calls'. The row has the fields prompt"),
        (bad_reward("read", path=__file__), "inputs"),
        ({"rl.reward": pf.Reward(function="mine:length", per="token")}, "for each of the 1 tokens"),
        (bad_reward("nan") | {"rl.rollout": "mine:retrying"}, "It returned nan"),
        ({"rl.rollout": "mine:low_words"}, "It is not a generator"),
    ],
)
def test_a_reward_is_tried_before_the_job_starts(tmp_path, changes, message):
    refused = rl_experiment(tmp_path, **changes).text(code=2).err
    assert message in refused and "This sample was made up" in refused
    assert not list(tmp_path.glob("runs/*/record.json"))


def test_a_sampler_that_is_not_the_trained_model_stops_the_run_before_its_step(tmp_path):
    experiment = rl_experiment(tmp_path)
    replace_in(tmp_path / "numpy_engine.py", "active]) @ self.head.T", "active]) @ self.head.T * 3")
    failed = experiment(code=1).run
    assert failed["step"] == 0 and "At step 1, the sampler's and the trainer's" in failed["message"]
    allowed = experiment("--set", "rl.max_gap=none").run
    assert allowed["id"] == failed["id"] and allowed["final"]["train/sampler_gap"] > 0.1


def test_a_loss_of_zero_still_learns_and_is_not_what_is_shown(tmp_path):
    experiment = rl_experiment(tmp_path, **QUICK_TO_LEARN, **{"rl.loss": "grpo"})
    shown = experiment.text("--rates", 0.1)
    rows = curve(experiment.path("--rates", 0.1))
    assert all(abs(row["train/loss"]) < 1e-6 < row["train/grad_norm"] for row in rows[1:4])
    assert rows[-1]["eval/reward"] > 2 * rows[0]["eval/reward"]
    assert f"step 12/12  reward {rows[-1]['train/reward']:.4f}" in shown.err
    assert "eval/reward" in shown.out


def test_the_experiments_own_loss(tmp_path):
    experiment = rl_experiment(tmp_path, **{"train.steps": 1})
    usual = experiment().run["final"]
    own = experiment("--set", "rl.loss=mine:plain_gradient").run["final"]
    assert own["train/grad_norm"] == pytest.approx(usual["train/grad_norm"], rel=1e-5)
    assert own["train/loss"] != pytest.approx(usual["train/loss"])
    failed = experiment("--set", "rl.loss=mine:mean_loss", code=1).run
    assert "Return one loss for each token" in failed["message"]


def test_a_rollout_and_a_loss_get_what_they_declare(tmp_path, monkeypatch):
    (words := tmp_path / "words.txt").write_text("w20")
    (factor := tmp_path / "factor.txt").write_text("3")
    monkeypatch.setenv("WORD", "w21")
    monkeypatch.setenv("FACTOR", "5")
    declared = {"options": {"times": 2}, "tools": ["cat"]}
    rollout = pf.Rollout(
        function="mine:declaring_rollout", inputs={"words": words}, env=["WORD"], **declared
    )
    loss = pf.RlLoss(
        function="mine:declaring_loss", inputs={"factor": factor}, env=["FACTOR"], **declared
    )
    changes = {"rl.rollout": rollout, "rl.max_tokens": 4, "train.steps": 1, "data.validation": None}
    usual = rl_experiment(tmp_path / "usual", **changes)().run
    scaled = rl_experiment(tmp_path / "scaled", **changes, **{"rl.loss": loss})().run
    assert all("w20 w21 w20 w21" in whole for whole in pf.load_rollouts(usual["path"]).transcript)
    norms = [run["final"]["train/grad_norm"] for run in (usual, scaled)]
    assert norms[1] == pytest.approx(2 * 3 * 5 * norms[0], rel=1e-5) and norms[0] > 0


@pytest.mark.parametrize("section", ["rl.reward", "rl.rewards.low", "rl.rollout", "rl.loss"])
def test_the_network_is_open_only_if_a_function_declares_it(tmp_path, monkeypatch, section):
    reward = pf.Reward(function="mine:declaring_reward", env=["PORT"])
    changes = {"rl.reward": reward, "rl.rollout": "mine:two_calls", "rl.max_tokens": 4}
    if section == "rl.rewards.low":
        changes |= {"rl.reward": None, "rl.rewards": {"low": reward}}
    experiment = rl_experiment(tmp_path, **changes, **{"train.steps": 1, "data.validation": None})
    with socket.create_server(("127.0.0.1", 0), backlog=128) as server:
        monkeypatch.setenv("PORT", str(server.getsockname()[1]))
        assert "network=True" in experiment(code=2).json["error"]
        assert experiment("--set", f"{section}.network=true").run["state"] == "done"


def test_rollouts_stay_within_their_size_and_keep_the_last_batch(tmp_path):
    path = rl_experiment(tmp_path, **{"rl.stored_mib": 0.008})().run["path"]
    sizes = [file.stat().st_size for file in Path(path, "rollouts").iterdir()]
    assert 0.004 < sum(sizes) / 2**20 <= 0.008
    assert list(pf.load_rollouts(path).step.unique()) == [3, 6, 9, 12]
    with pytest.raises(pf.InputError, match="There is no run at"):
        pf.load_rollouts(tmp_path)


COMPARING = """
import pinfold as pf

def compared(scale: str):
    (run,) = runs(scale, rates=(0.1,))
    control = run.override({"name": "control", "optimizer.lr": 0})
    return pf.compare(name="rl", baseline=control, candidate=run, metric="eval/reward", seeds=3)

launch(compared)
"""


def test_a_control_at_a_rate_of_zero_is_compared_and_reported(tmp_path):
    experiment = rl_experiment(tmp_path, **QUICK_TO_LEARN)
    replace_in(tmp_path / "launch.py", "launch(runs)", COMPARING)
    launched = experiment().json
    assert '"verdict": "better"' in json.dumps(launched)
    controls = [run for run in launched["runs"] if run["name"].startswith("control")]
    for control in controls:
        scores = {row["eval/reward"] for row in curve(control["path"]) if "eval/reward" in row}
        assert len(scores) == 1 and control["final"]["train/kl"] == 0
    assert len(controls) == 3
    page = Path(experiment("report").json["output"]).read_text()
    assert "Held-out reward by KL divergence" in page and "Rollouts of control" in page
    assert "&lt;unk&gt;" in page or "&lt;pad&gt;" in page


def test_a_sweep_is_ranked_by_its_held_out_reward(tmp_path):
    launched = rl_experiment(tmp_path, **QUICK_TO_LEARN)("--rates", "0,0.1").json
    assert [recipe["name"] for recipe in launched["ranking"]] == ["tiny-lr0.1", "tiny-lr0.0"]
    best = launched["ranking"][0]["eval/reward"]["mean"]
    history = json.dumps(pinfold(tmp_path, "history").json)
    assert f"tiny-lr0.1 has eval/reward {best:.4f}, the highest of 2." in history


def test_prompts_as_text_chats_or_ids_and_what_inspect_shows(tmp_path):
    run = rl_run(tmp_path, **{"data.validation": None, "train.epochs": 2, "rl.updates": 3})
    rows = [{"prompt": "w1 w2"}, {"messages": [{"role": "user", "content": "w3"}]}]
    chat.write_rows(tmp_path / "prompts.jsonl", [*rows, {"prompt_ids": [9] * 30, "Answer": 7}])
    prompts = tiny.prepared(run).questions["train"].encoded(range(3))
    assert [prompt.tokens for prompt in prompts] == [[30, 4, 5], [30, 28, 6, 31, 29], [9] * 30]
    assert prompts[2].row["answer"] == 7 and RunPrompter(run).stop_ids == {1, 31}
    experiment = rl_experiment(tmp_path, run=run)
    shown = experiment.text("inspect", "--rows", 3).out
    assert "3 of 3 prompts kept; in 1, train.seq_len leaves room for fewer" in shown
    assert "prompt: <bos> user w3 <end> assistant" in shown
    assert experiment("plan").run["steps"] == 2 * 3
    table = pf.load_rollouts(experiment().run["path"])
    assert np.max(list(map(len, table[table.row == 3].tokens))) == 2


def test_a_chat_a_stop_text_a_holdout_and_no_reference(tmp_path):
    changes = {"rl.chat": True, "rl.stop": ["w7"], "rl.holdout": 0.25, "rl.log_kl": False}
    run = rl_run(tmp_path, **changes, **{"data.validation": None, "rl.max_tokens": 12})
    splits = tiny.prepared(run).questions
    assert (splits["train"].rows, splits["validation"].rows) == (15, 5)
    assert splits["train"].encoded([0])[0].tokens[-2:] == [31, 29]
    done = rl_experiment(tmp_path, run=run)().run
    table = pf.load_rollouts(done["path"])
    stopped = table[[10 in tokens for tokens in table.tokens]]
    assert len(stopped) and all(tokens.index(10) == len(tokens) - 1 for tokens in stopped.tokens)
    assert not stopped.is_cut.any() and not stopped.text.str.contains("w7").any()
    assert "eval/reward" in done["final"] and "train/kl" not in done["final"]


def test_a_held_out_prompt_that_is_trained_on_is_refused(tmp_path):
    run = rl_run(tmp_path)
    with pytest.raises(pf.InputError, match="20 of 20 validation prompts are also in the training"):
        tiny.prepared(run.override({"data.validation": run.data.train}))


def test_going_back_into_a_batch_on_s3_gives_the_same_weights(tmp_path, s3):
    from pinfold.store.location import Location

    experiment = rl_experiment(tmp_path, **REUSING)
    first = experiment("--store", s3).run
    table = pf.load_rollouts(first["path"])
    experiment("--store", s3, "--only", first["name"], "--from-step", 9, "--stop-at", 10)
    assert (Location.parse(first["path"]) / "checkpoints/step-10/batch.npz").exists()
    again = experiment("--store", s3).run
    assert again["weights_sha256"] == first["weights_sha256"]
    assert pf.load_rollouts(again["path"]).equals(table)
