"""The examples of docs/extending.md, each applied to a copy of the harness."""

import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from support import ROOT
from support.launching import curve, on_both_engines
from support.repos import replace_in

SOUP = """\
import json
from pathlib import Path

import pinfold as pf

base = pf.Run.from_dict(json.loads(Path(__file__).with_name("run.json").read_text()))
first, second = pf.sweep(base.override({{"train.steps": 2}}), {{"optimizer.lr": [1e-2, 3e-2]}})
pf.launch(lambda scale: {use})
"""


def section(title):
    text = (ROOT / "docs/extending.md").read_text()
    return text.partition(f"## {title}\n")[2].partition("\n## ")[0]


def extended(title, folder):
    """Return the variables with which a launcher runs on a harness that has the example."""
    text = section(title)
    package = shutil.copytree(ROOT / "lib/src/pinfold", folder / "src/pinfold")
    files = re.findall(r"(?ms)^`(\S+\.py)`:\n\n```python\n(.*?)```", text)
    (new_folder,) = {(package / name).parent for name, _ in files}
    new_folder.mkdir()
    for name, source in [(new_folder / "__init__.py", ""), *files]:
        (package / name).write_text(source)
    registering = r"(?s)line to `(\w+)` in `(\S+)`:\n\n```python\n(.*?)```"
    ((table, file, line),) = re.findall(registering, text)
    replace_in(package / file, f"{table} = {{\n", f"{table} = {{\n{line}")
    return {"PYTHONPATH": str(folder / "src")}


@on_both_engines
def test_an_objective(experiment, tmp_path):
    env, short = extended("An objective", tmp_path), ("--set", "train.steps=2")

    def first_loss(gamma):
        options = ("--set", "objective=focal", "--set", f"objective.options.gamma={gamma}")
        return curve(experiment(*short, *options, env=env).run["path"])[0]["train/loss"]

    # A new model gives each of its 32 tokens about the same probability.
    plain = first_loss(0)
    assert first_loss(4) == pytest.approx((1 - np.exp(-plain)) ** 4 * plain, rel=0.03)
    assert plain == pytest.approx(np.log(32), rel=0.2)


def test_a_back_end(experiment, finished, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    cluster, env = experiment.profile('backend = "detached"'), extended("A back end", tmp_path)
    assert experiment(*cluster, "--detach", env=env).run["job"]["backend"] == "detached"
    run = experiment(*cluster, env=env).run
    assert run["weights_sha256"] == finished.outcome.run["weights_sha256"]
    assert run["job"]["submission"] == 1


@on_both_engines
def test_a_kind_of_node(experiment, tmp_path):
    env = extended("A kind of node", tmp_path)
    (use,) = re.findall(r"`(pf\.Soup.*?)`", section("A kind of node"))
    (experiment.folder / "launch.py").write_text(SOUP.format(use=use))
    assert "soup is the mean of 2 models." in experiment.text("plan", env=env).out
    made = experiment(env=env).json
    (soup,) = made["artifacts"]
    first, second = (load_file(f"{run['path']}/hf/model.safetensors") for run in made["runs"])
    mean = load_file(f"{soup['path']}/model.safetensors")
    assert soup["final"] == {"tensors": len(first)}
    assert all(np.array_equal(mean[name], (first[name] + second[name]) / 2) for name in first)
    (other,) = experiment("--set", "train.seed=1", env=env).json["artifacts"]
    assert other["state"] == "done" and other["id"] != soup["id"]
