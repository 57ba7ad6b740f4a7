"""The examples of docs/extending.md, each applied to a copy of the harness."""

import re
import shutil

import pytest

from support import ROOT
from support.launching import curve, on_both_frameworks, on_levanter, record, sets
from support.pipeline import nodes, pipeline, rewrite
from support.repos import replace_in

WITH_TORCH = """
import torch


def sign_descent(parameters, learning_rate, decay: float = 0.0):
    groups = [{"params": parameters[:1], "lr": learning_rate / 2}, {"params": parameters[1:]}]
    optimizer = torch.optim.NAdam(groups, learning_rate, weight_decay=decay)

    def as_some_do(*_):
        parameters[-1].grad = None
        optimizer.param_groups[1]["eps"] *= 2

    optimizer.register_step_pre_hook(as_some_do)
    return optimizer
"""


def section(title):
    text = (ROOT / "docs/extending.md").read_text().partition(f"## {title}\n")[2].partition("\n## ")
    return text[0], re.findall(r"(?s)```python\n(.*?)```", text[0])


def extended(title, folder):
    """The variables with which a launcher runs on a harness that has the example."""
    text, (source, line) = section(title)
    package = shutil.copytree(ROOT / "lib/src/pinfold", folder / "src/pinfold")
    (package / re.search(r"as `(\S+\.py)`", text)[1]).write_text(source)
    table, file = re.search(r"line to `(\w+)` in `(\S+)`", text).groups()
    replace_in(package / file, f"{table} = {{\n", f"{table} = {{\n{line}")
    return {"PYTHONPATH": str(folder / "src")}


@on_both_frameworks
def test_an_optimizer_trains_resumes_to_the_same_bits_and_takes_options(tmp_path, framework):
    source, setting = section("An optimizer")[1]
    experiment = pipeline(tmp_path, f"return tiny.replace(optimizer={setting.strip()})", framework)
    (tmp_path / "mine.py").write_text(WITH_TORCH if framework == "torch" else source)
    whole = experiment("--store", tmp_path / "whole").run
    losses = [row["eval/loss"] for row in curve(whole["path"]) if "eval/loss" in row]
    assert losses == sorted(losses, reverse=True) and losses[0] > losses[-1]
    assert "mine.py" in record(whole["path"])["imports"]["experiment"]
    experiment("--stop-at", 5)
    assert experiment().run["weights_sha256"] == whole["weights_sha256"]
    exact = ["--exact"] if framework == "levanter" else []
    other = experiment("plan", *exact, *sets({"optimizer.options.decay": 0.5})).run
    assert other["id"] != whole["id"] and other["spec"]["optimizer"]["options"] == {"decay": 0.5}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer.options.decya": 1}, "Did you mean 'decay'"),
        ({"optimizer.options.decay": "much"}, "decay of the optimizer must be a number"),
        ({"optimizer.function": "mine:other"}, "has no function 'other'"),
        ({"optimizer.beta1": 0.5}, "no setting 'beta1'. Choose from: function"),
        ({"objective": "late"}, "Choose from: lm, dpo"),
        ({"objective": "dpo"}, "go together"),
    ],
)
def test_plan_holds_a_component_against_its_settings(tmp_path, changes, message):
    source, setting = section("An optimizer")[1]
    experiment = pipeline(tmp_path, f"return tiny.replace(optimizer={setting.strip()})")
    (tmp_path / "mine.py").write_text(source)
    assert message in experiment("plan", *sets(changes), code=2).err


@on_levanter
def test_an_objective(experiment, finished, tmp_path):
    run = experiment("--set", "objective=late", env=extended("An objective", tmp_path)).run
    late, usual = (curve(one["path"])[0]["train/loss"] for one in (run, finished.outcome.run))
    assert 0.3 * usual < late < 0.6 * usual and "hf" in run["exports"]


def test_a_back_end(experiment, finished, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    cluster, env = experiment.profile('backend = "detached"'), extended("A back end", tmp_path)
    assert experiment(*cluster, "--detach", env=env).run["job"]["backend"] == "detached"
    run = experiment(*cluster, env=env).run
    assert run["weights_sha256"] == finished.outcome.run["weights_sha256"]
    assert run["job"]["submission"] == 1


def test_a_kind_of_node(tmp_path):
    experiment, env = pipeline(tmp_path / "exp"), extended("A kind of node", tmp_path)
    (use,) = re.findall(r"`(pf\.head.*?)`", section("A kind of node")[0])
    rewrite(experiment, f'return tiny.override({{"data.train": {use}}})')
    found = nodes(experiment(env=env))
    assert found["sample"]["final"] == {"lines": 5}
    assert record(found["tiny"]["path"])["data"]["train"]["documents"] == 5
