"""The guard around the functions that are no artifact's: a map's, a judge, and those of a run."""

import json
from pathlib import Path

import pytest

from support import scoring
from support.guarding import KERNELS, guard_of, log_of, with_landlock, with_module
from support.launching import curve, sets
from support.maps import write_file
from support.pipeline import nodes, rewrite
from support.repos import pinfold

MAPS = """\
import random, tempfile
from pathlib import Path

DRAWS = random.Random(0)

def stateful(rows):
    left = Path(tempfile.gettempdir(), "left")
    for row in rows:
        yield {"draw": DRAWS.random(), "was_left": left.exists()}
    left.touch()

def peeking(rows, forgives: bool):
    for row in rows:
        try:
            Path(WORDS).read_text()
        except PermissionError:
            if not forgives:
                raise
        yield row
"""


def with_files(folder, body, files=4):
    experiment = with_module(folder, f"WORDS = {str(folder / 'words.txt')!r}\n{MAPS}", body)
    (folder / "raw").mkdir()
    for number in range(files):
        write_file(folder, number)
    return experiment


def test_each_file_of_a_map_starts_from_fresh_state(tmp_path):
    body = "return [pf.Map(name='drawn', function='mine:stateful', source='raw')]"
    experiment = with_files(tmp_path, body)
    experiment("--map-workers", 1)
    write_file(tmp_path, 4)
    grown = nodes(experiment("--map-workers", 1))["drawn"]
    at_once = nodes(experiment("--map-workers", 2, "--store", tmp_path / "other"))["drawn"]
    outputs = [file.read_text() for one in (grown, at_once) for file in Path(one["path"]).iterdir()]
    assert len(outputs) == 10 and len(set(outputs)) == 1 and "true" not in outputs[0]


def test_a_map_is_denied_what_it_does_not_declare(tmp_path):
    body = """
        peeking = pf.Map(name="peeking", function="mine:peeking", source="raw")
        return [peeking.replace(name=f"{on}", options={"forgives": on}) for on in (False, True)]
    """
    found = nodes(with_files(tmp_path, body)(code=1))
    assert "000.jsonl:1: mine.py, line 16: It may not read" in found["False"]["message"]
    assert guard_of(found["True"])["denied"] == [f"read {tmp_path}/words.txt"]
    assert f"denied: read {tmp_path}/words.txt" in log_of(found["True"])


JUDGE = """\
import itertools, os
from pathlib import Path

CALLS = itertools.count()

def listed(text, row, words):
    return {"words": len(words.read_text().split()), "call": next(CALLS), "site": "SITE" in os.environ}

def peeking(text, row, path: str):
    return len(Path(path).read_text())
"""  # noqa: E501


def test_a_judge_has_its_own_inputs_and_its_own_state(tmp_path):
    body = """
        listed = pf.Answers(
            source="next.jsonl", max_tokens=1, function="mine:listed", inputs={"words": "words.txt"}
        )
        path = {"path": str(Path("words.txt").resolve())}
        peeking = listed.replace(function="mine:peeking", inputs=None, options=path)
        sets = {"a": listed, "b": listed.replace(env=["SITE"])}
        return [
            pf.Evaluate(name="listed", model=tiny, answers=sets),
            pf.Evaluate(name="peeking", model=tiny, answers={"a": peeking}),
        ]
    """
    experiment = with_module(tmp_path, JUDGE, body)
    scoring.write_sets(tmp_path)

    def scores(found):
        final = found["listed"]["final"]
        return [[final[f"eval/answers/{s}/{n}"] for n in ("words", "call", "site")] for s in "ab"]

    found = nodes(experiment(code=1, env={"SITE": "x"}))
    assert scores(found) == [[3, 3.5, 0], [3, 3.5, 1]]
    assert guard_of(found["listed"])["audit_hook"]
    assert f'inputs={{"words": "{tmp_path}/words.txt"}}' in found["peeking"]["message"]
    (tmp_path / "words.txt").write_text("one two")
    assert scores(nodes(experiment("--only", "listed"))) == [[2, 3.5, 0], [2, 3.5, 0]]


OF_A_RUN = """\
import os, subprocess
from pathlib import Path

def scaled(step, steps, share):
    return float(share.read_text()) * float(os.environ.get("SCALE", 1))

def peeking(step, steps, how: str, at: int = 1):
    if step >= at and how == "python":
        Path(WORDS).read_text()
    if step >= at and how == "native":
        import pyarrow
        pyarrow.OSFile(WORDS)
    if step >= at and how == "program":
        subprocess.run(["date"])
    if step >= at and how == "variable":
        os.environ["SCALE"]
    return 1

def forgiving(step, steps):
    try:
        Path(WORDS).read_text()
    except OSError:
        child = subprocess.run("echo $SCALE", shell=True, capture_output=True)
        return len(child.stdout)

def share(out):
    (out / "share.txt").write_text("0.25")

def mask(row, rng, words):
    for word in words.read_text().split():
        row.weights[row.tokens == row.tokenizer.token_to_id(word)] = 0

def weighted(outputs, weight):
    return {"weight": float(weight.read_text()) + 0 * outputs.losses}

def descent(learning_rate, weight):
    import optax
    return optax.sgd(learning_rate * float(weight.read_text()))

"""
BIGRAM = """\
import equinox as eqx, jax

class Bigram(eqx.Module):
    head: jax.Array

    def __call__(self, tokens, segments, key):
        return self.head[tokens]

def bigram(shape, key, weight):
    scale = float(weight.read_text())
    return Bigram(scale * jax.random.normal(key, (shape.vocab_size, shape.width)))
"""


def with_run(folder, body, kernel="new", framework="numpy"):
    module = f"WORDS = {str(folder / 'words.txt')!r}\n{OF_A_RUN}"
    return with_module(folder, module, body, kernel, framework)


def test_a_schedule_takes_a_node_and_a_variable_and_is_reproduced_with_them(tmp_path):
    body = """
        inputs = {"share": own("share") / "share.txt"}
        schedule = pf.Schedule(function="mine:scaled", inputs=inputs, env=["SCALE"])
        return [tiny.replace(schedule=schedule)]
    """
    experiment = with_run(tmp_path, body)
    assert experiment("plan").run["provisional"]
    usual, doubled = experiment().run, experiment(env={"SCALE": "2"}).run
    rates = [curve(run["path"])[-1]["train/lr"] for run in (usual, doubled)]
    assert rates == pytest.approx([0.0025, 0.005]) and usual["id"] != doubled["id"]
    assert guard_of(doubled)["denied"] == []
    stored = json.loads(Path(doubled["path"], "record.json").read_text())
    assert stored["inputs"]["schedule.env.SCALE"] == '"2"'
    assert stored["needs"]["schedule.inputs.share"]["part"] == "out/share.txt"


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_runs_function_is_denied_before_the_queue_or_in_the_worker(tmp_path, kernel):
    experiment = with_run(tmp_path, "return [tiny]", kernel)
    advice = {"python": "inputs={", "program": 'tools=["date"]', "variable": 'env=["SCALE"]'}
    for how, line in (advice | ({"native": "inputs={"} if kernel == "new" else {})).items():
        options = sets({"schedule.function": "mine:peeking", "schedule.options.how": how})
        assert f"Declare it: {line}" in experiment("plan", *options, code=2, env={"SCALE": "2"}).err

    run = experiment(*sets({"schedule.function": "mine:forgiving"}), env={"SCALE": "2"}).run
    assert curve(run["path"])[-1]["train/lr"] == pytest.approx(0.01), "its child saw no SCALE"
    assert guard_of(run) == {
        "audit_hook": True,
        "landlock": ["files"] if kernel == "new" else [],
        "denied": [f"read {tmp_path}/words.txt"],
    }
    assert "not allowed to read" in run["message"] and "denied: read" in log_of(run)


@with_landlock
@pytest.mark.engine
def test_every_function_of_a_levanter_run_takes_inputs(tmp_path):
    body = """
        weight = {"weight": "weight.txt"}
        return [tiny.override({
            "train.steps": 3,
            "model": pf.Transformer(
                architecture="custom", layers=1, width=16, mlp_width=24, heads=1, vocab_size=32
            ),
            "jax": pf.Jax(function="network:bigram", inputs=weight),
            "loss": pf.Loss(function="mine:weighted", inputs=weight),
            "optimizer": pf.Optimizer(function="mine:descent", lr=0.1, inputs=weight),
            "data.transform": pf.Transform(function="mine:mask", inputs={"words": "masked.txt"}),
        })]
    """
    experiment = with_run(tmp_path, body, framework="levanter")
    (tmp_path / "network.py").write_text(BIGRAM)
    (tmp_path / "weight.txt").write_text("0.5")
    (tmp_path / "masked.txt").write_text("w1 w2")
    run = experiment().run
    assert run["final"]["train/weight"] == pytest.approx(0.5)
    assert guard_of(run) == {"audit_hook": True, "landlock": ["files"], "denied": []}
    (tmp_path / "masked.txt").write_text("w3")
    assert "the input words changed" in experiment("plan").run["why"][0]
    (tmp_path / "weight.txt").unlink()
    assert pinfold(tmp_path, "reproduce", run["path"]).run["verdict"] == "identical"


@with_landlock
@pytest.mark.engine
def test_a_transform_is_guarded_in_the_loaders_processes(tmp_path):
    experiment = with_run(tmp_path, "return []", framework="transformers")
    with (tmp_path / "mine.py").open("a") as module:
        module.write("def sly(row, rng):\n    Path(WORDS).read_text()\n")
    changes = '{"data.transform": "mine:sly", "execution.loader_workers": 1}'
    rewrite(experiment, f"return [tiny.override({changes})]")
    assert f'inputs={{"words": "{tmp_path}/words.txt"}}' in experiment(code=1).run["message"]
