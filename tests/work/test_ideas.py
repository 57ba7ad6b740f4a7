"""The examples of docs/ideas.md, through the launcher and on both engines."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import pinfold as pf
from pinfold.project.reproduce.rebuild import rebuild_experiment
from pinfold.store.runs import NodeFolder
from support import ROOT, chat, tiny
from support.launching import (
    LEVANTER,
    TORCH,
    Experiment,
    assert_same_but_for_rounding,
    call,
    curve,
    on_both_engines,
    on_levanter,
    record,
    sets,
)
from support.repos import replace_in

WITH_TORCH = """
import torch


def sign_descent(parameters, learning_rate, decay: float = 0.0):
    groups = [{"params": parameters[:1], "lr": learning_rate / 2}, {"params": parameters[1:]}]
    optimizer = torch.optim.NAdam(groups, learning_rate, weight_decay=decay)

    def as_some_do(*_):
        parameters[-1].grad = None
        optimizer.param_groups[1]["eps"] *= 2
        optimizer.calls = getattr(optimizer, "calls", 0) + 1
        if optimizer.calls > 2:
            state = optimizer.state[parameters[0]]
            state.setdefault("slow", [parameters[0].detach().clone()])
            parameters[0].data.lerp_(state["slow"][0], 1 / optimizer.calls)

    optimizer.register_step_pre_hook(as_some_do)
    return optimizer
"""
TWO_DEVICES = {
    "levanter": ({}, {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}),
    "transformers": ({"execution.devices": 2}, {}),
}


def example(title):
    """Its code, and its setting."""
    text = (ROOT / "docs/ideas.md").read_text().partition(f"## {title}\n")[2].partition("\n## ")[0]
    *code, setting = re.findall(r"(?s)```python\n(.*?)```", text)
    return "".join(code), eval(setting, {"pf": pf})


def with_ideas(folder, framework, titles, changes=(), run=None):
    """`titles` are by the setting that each example goes into."""
    found = {setting: example(title) for setting, title in titles.items()}
    run = (run or tiny.tiny_run()).override(dict(changes) | {s: one[1] for s, one in found.items()})
    experiment = Experiment.create(folder, run, framework)
    (folder / "mine.py").write_text("\n\n".join(code for code, _ in found.values()))
    return experiment


def assert_resumes_and_spreads(experiment, framework, whole):
    experiment("--stop-at", 5)
    assert experiment().run["weights_sha256"] == whole["weights_sha256"]
    settings, env = TWO_DEVICES[framework]
    store = ["--store", experiment.folder / "spread", "--microbatch", 1]
    spread = experiment(*store, *sets(settings), env=env).run
    assert record(spread["path"])["attempts"][0]["hardware"]["devices"] == 2
    assert_same_but_for_rounding(spread["path"], whole["path"])


@on_both_engines
def test_groups_a_schedule_a_transform_and_a_loss_together(tmp_path, framework):
    titles = {"optimizer": "Parameter groups", "schedule": "A schedule"}
    titles |= {"data.transform": "A row transform", "loss": "A loss term and metrics"}
    experiment = with_ideas(tmp_path, framework, titles, {"checkpoints.keep": None})
    whole = experiment("--store", tmp_path / "whole").run
    rows, stored = curve(whole["path"]), record(whole["path"])
    shares = [1 / 3, 2 / 3, 1, 0.75**0.5]
    assert [row["train/lr"] for row in rows[:4]] == pytest.approx([1e-2 * one for one in shares])
    assert 0.1 < rows[0]["train/loss_term"] < 0.3 and 0 < rows[-1]["eval/accuracy"] < 1
    assert list(stored["imports"]["experiment"]) == ["mine.py"]
    assert (
        stored["spec"]["loss"]
        == pf.Loss(function="mine:confidence", options={"weight": 0.1}).to_dict()
    )

    exports = experiment("export", "--step", 0, "--store", tmp_path / "whole").run["exports"]
    first, last = (
        load_file(Path(exports[n]["path"], "model.safetensors")) for n in ("hf-step-0", "hf")
    )
    still = {name for name in first if np.array_equal(first[name], last[name])}
    assert still == {name for name in first if re.search(r"layers\.0\.|embed_tokens", name)}
    assert stored["trained_parameters"] == sum(first[name].size for name in first.keys() - still)
    assert_resumes_and_spreads(experiment, framework, whole)

    again = rebuilt(experiment, whole, tmp_path / "again")
    assert again["weights_sha256"] == whole["weights_sha256"] and again["id"] == whole["id"]


def rebuilt(experiment, run, folder):
    """From the store alone, as `reproduce` does it, but on the harness under test."""
    folder.mkdir()
    rebuild_experiment(NodeFolder.open(run["path"]), record(run["path"]), folder, {})
    shutil.copy(experiment.folder / "pyproject.toml", folder)
    return call([experiment.python, "launch.py", "--json"], folder).expect(0).run


@on_both_engines
def test_muon_with_lora_dropout_on_chats_resumes_to_the_same_bits(tmp_path, framework):
    changes = {"sft.lora": pf.Lora(rank=4, dropout=0.2, embeddings=True), "execution.microbatch": 2}
    experiment = with_ideas(
        tmp_path, framework, {"optimizer": "Muon"}, changes, chat.sft_run(tmp_path)
    )
    options = sets({"optimizer.skip_outliers": 4})
    settings, env = TWO_DEVICES[framework]
    options += sets(settings)
    whole = experiment(*options, "--store", tmp_path / "whole", env=env).run
    rows = curve(whole["path"])
    assert rows[-1]["eval/loss"] < rows[0]["eval/loss"] - 0.05
    experiment(*options, "--stop-at", 5, env=env)
    assert experiment(*options, env=env).run["weights_sha256"] == whole["weights_sha256"]
    quiet = experiment(*options, *sets({"sft.lora.dropout": 0}), "--stop-at", 4, env=env).run
    losses = [[row["train/loss"] for row in one[1:5]] for one in (rows, curve(quiet["path"]))]
    assert losses[0][0] == pytest.approx(losses[1][0], rel=1e-6) and losses[0][3] != losses[1][3]


@pytest.mark.parametrize("framework", [LEVANTER, TORCH])
def test_an_optimizer_trains_resumes_to_the_same_bits_and_takes_options(tmp_path, framework):
    experiment = with_ideas(tmp_path, framework, {"optimizer": "An optimizer"})
    if framework == "torch":
        run = tiny.torch_run().replace(optimizer=example("An optimizer")[1])
        (tmp_path / "run.json").write_text(json.dumps(run.to_dict()))
        (tmp_path / "mine.py").write_text(WITH_TORCH)
    options = sets(
        {"optimizer.groups.slow.match": "*.mlp.*", "optimizer.groups.slow.lr_scale": 0.5}
    )
    whole = experiment(*options, "--store", tmp_path / "whole").run
    losses = [row["eval/loss"] for row in curve(whole["path"]) if "eval/loss" in row]
    assert losses == sorted(losses, reverse=True) and losses[0] > losses[-1]
    experiment(*options, "--stop-at", 5)
    assert experiment(*options).run["weights_sha256"] == whole["weights_sha256"]
    exact = ["--exact"] if framework == "levanter" else []
    other = experiment("plan", *exact, *sets({"optimizer.options.decay": 0.5})).run
    assert other["id"] != whole["id"] and other["spec"]["optimizer"]["options"] == {"decay": 0.5}


@on_levanter
def test_a_jax_model_is_counted_trained_resumed_and_spread(tmp_path, framework):
    shape = pf.Transformer(
        architecture="custom", layers=1, width=16, mlp_width=24, heads=1, vocab_size=32
    )
    experiment = with_ideas(tmp_path, framework, {"jax": "A JAX model"}, {"model": shape})
    whole = experiment("--store", tmp_path / "whole").run
    assert whole["parameters"] == 2 * 32 * 16 + 17 * 24 + 25 * 24 + 25 * 16
    assert whole["final"]["eval/loss"] < np.log(32) - 0.1 and not whole["exports"]
    assert "warning" not in experiment("logs", "--store", tmp_path / "whole").run["log"]
    assert_resumes_and_spreads(experiment, framework, whole)
    replace_in(tmp_path / "mine.py", "jnp.tril(", "(")
    refused = experiment(code=1).run
    assert "a token sees a later one" in refused["message"] and refused["step"] == 0
    replace_in(tmp_path / "mine.py", "(segments[:, None] == segments)", "jnp.tri(len(tokens))")
    assert "a token sees another document" in experiment(code=1).run["message"]
    # With noise, the microbatch is in the id.
    ids = [experiment("plan", "--microbatch", rows).run["id"] for rows in (1, 2)]
    noise = "self.embed[tokens] * (1 if key is None else jax.random.uniform(key))"
    replace_in(tmp_path / "mine.py", "self.embed[tokens]", noise)
    ids += [experiment("plan", "--microbatch", rows).run["id"] for rows in (1, 2)]
    assert ids[0] == ids[1] and ids[2] != ids[3]
    replace_in(tmp_path / "mine.py", "shape.mlp_width", "shape.mlp")
    assert "mine.py, line 20: AttributeError" in experiment("plan", code=2).err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer.options.decya": 1}, "Did you mean 'decay'"),
        ({"optimizer.options.decay": "much"}, "decay of the optimizer must be a number"),
        ({"optimizer.function": "mine:other"}, "has no function 'other'"),
        ({"optimizer.beta1": 0.5}, "no setting 'beta1'"),
        ({"optimizer.groups.a.match": "mlp"}, "'mlp' matches no trained parameter"),
        ({"optimizer.groups.a.match": "*", "optimizer.groups.a.frozen": True}, "freezes every"),
        ({"schedule.options.warmup": 0}, "mine.py, line 13: ZeroDivisionError"),
        ({"schedule.options.warmup": -1}, "cannot be used"),
        ({"schedule.warmup": 0.1}, "schedule.warmup would be ignored"),
        ({"data.transform.options.share": "half"}, "share of the transform must be a number"),
        ({"loss": "mine:mask"}, "needs rng"),
        ({"objective": "late"}, "Choose from: lm, sft, dpo"),
        ({"objective": "dpo"}, "go together"),
    ],
)
def test_plan_holds_a_function_against_its_settings(tmp_path, changes, message):
    titles = {
        "optimizer": "An optimizer",
        "schedule": "A schedule",
        "data.transform": "A row transform",
    }
    assert message in with_ideas(tmp_path, "numpy", titles)("plan", *sets(changes), code=2).err


def test_inspect_shows_a_transform_and_its_code_is_in_the_id(tmp_path):
    experiment = with_ideas(tmp_path, "numpy", {"data.transform": "A row transform"})
    shown = experiment("inspect").run
    for split, has_some in {"train": True, "validation": False}.items():
        spans = [
            s
            for row in shown["splits"][split]["rows"]
            for one in row["sequences"]
            for s in one["spans"]
        ]
        assert [s["scored"] for s in spans if 2 in s["ids"]][:1] == [False] * has_some
    replace_in(tmp_path / "mine.py", "<unk>", "<pad>")
    assert experiment("plan").run["id"] != shown["id"]
