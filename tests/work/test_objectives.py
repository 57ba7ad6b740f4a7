"""Other losses on pairs, and objectives that an experiment brings, on both engines."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import pinfold as pf
from pinfold.analysis.comparable import unlike
from pinfold.data.batching.rows import batch_rows
from pinfold.objectives.base import objective_of
from pinfold.project.ids.differences import facts
from support import ROOT, tiny
from support.chat import dpo_run
from support.launching import Experiment, call, curve, on_both_engines, sets
from support.torch_environments import python_of

STEPS, LR, BETAS = 10, 1e-3, {"ipo": 0.5, "simpo": 2.0}
OWN = """
from pinfold.extend import Preferences


def ipo(pairs, scale: float = 1.0):
    chosen = (pairs.chosen - pairs.reference_chosen) / pairs.chosen_tokens
    rejected = (pairs.rejected - pairs.reference_rejected) / pairs.rejected_tokens
    return scale * (chosen - rejected - 1 / (2 * pairs.beta)) ** 2


def mean(pairs):
    return pairs.losses.mean()


class Simpo(Preferences):
    def pair_losses(self, pairs):
        assert pairs.reference_chosen is None
        margin = pairs.chosen / pairs.chosen_tokens - pairs.rejected / pairs.rejected_tokens
        return pairs.ops.softplus(0.5 - pairs.beta * margin)


class NoObjective:
    pass
"""


def example(page, opening):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / page).read_text())
    return next(block for block in blocks if opening in block)


def with_own_code(folder, run, framework):
    experiment = Experiment.create(folder, run, framework)
    documented = [example("ideas.md", "class HardTokens"), example("dpo.md", "def hinge")]
    (folder / "mine.py").write_text("\n".join([*documented, OWN]))
    return experiment


def steps_of(run):
    return [row for row in curve(run["path"]) if "train/loss" in row]


@pytest.fixture(scope="module")
def pairs_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    run = dpo_run(folder).override({"dpo.lora": None, "train.steps": STEPS})
    return run.override(
        {
            "model.weights": tiny.write_model(run.override({"dpo": None}), folder / "base"),
            "schedule": pf.Schedule(shape="constant", warmup=0),
            "optimizer.weight_decay": 0,
        }
    )


@pytest.fixture(scope="module")
def by_the_formulas(pairs_run, tmp_path_factory):
    pairs, size = tiny.prepared(pairs_run).questions["train"], pairs_run.train.batch_size
    batches = [
        [
            [[option.tokens.tolist(), option.scored.tolist()] for option in pair.options]
            for pair in pairs.read(batch_rows(pairs.rows, size, pairs_run.train.seed, step))
        ]
        for step in range(STEPS)
    ]
    cases = [{"name": name, "beta": BETAS[name], "lr": LR, "batches": batches} for name in BETAS]
    (file := tmp_path_factory.mktemp("formulas") / "cases.json").write_text(json.dumps(cases))
    script = ROOT / "tests/support/pair_losses.py"
    return call([python_of("exp46"), "-P", script, pairs_run.model.weights, file], ROOT).json


@on_both_engines
@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("ipo", {"dpo.loss": "mine:ipo"}),
        ("simpo", {"dpo.loss": "simpo", "objective": "mine:Simpo"}),
    ],
)
def test_ten_steps_follow_the_formula(pairs_run, by_the_formulas, framework, name, own, tmp_path):
    experiment = with_own_code(tmp_path, pairs_run, framework)
    options = ("--rates", LR, *sets({"dpo.beta": BETAS[name]}))
    named = experiment(*options, *sets({"dpo.loss": name})).run
    for run in (named, experiment(*options, *sets(own)).run):
        steps = [[row["train/loss"], row["train/grad_norm"]] for row in steps_of(run)]
        assert np.array(steps) == pytest.approx(np.array(by_the_formulas[name]), rel=1e-3)
    log = Path(named["path"], "logs/attempt-1-rank-0.log").read_text()
    has_reference = name == "ipo"
    assert ("reference's log-probabilities" in log) == has_reference
    assert ("eval/dpo_margin_ref" in named["final"]) == has_reference
    assert named["final"]["eval/loss"] > 0 and "eval/dpo_accuracy" in named["final"]


@on_both_engines
def test_the_documented_loss_trains_and_a_mean_is_refused(pairs_run, framework, tmp_path):
    experiment = with_own_code(tmp_path, pairs_run.override({"train.steps": 2}), framework)
    hinged = experiment(*sets({"dpo.loss": "mine:hinge", "dpo.loss.options.margin": 3})).run
    assert steps_of(hinged)[0]["train/loss"] == pytest.approx(3, abs=1e-4)
    failed = experiment(*sets({"dpo.loss": "mine:mean"}), code=1).run
    assert "Return one loss for each pair" in failed["message"]


@on_both_engines
def test_the_documented_objective_changes_its_rows_and_its_loss(framework, tmp_path):
    experiment = with_own_code(tmp_path, tiny.tiny_run().override({"train.steps": 2}), framework)
    (tmp_path / "late.py").write_text(
        "def late(row, rng):\n    row.weights[: len(row.weights) // 2] = 0"
    )

    def first_step(changes):
        run = experiment(*sets(changes)).run
        return steps_of(run)[0]["train/loss"], run["final"]["eval/loss"]

    own = {"objective": "mine:HardTokens"}
    every_token = first_step(own | {"objective.options.least_loss": 0})
    assert every_token == pytest.approx(first_step({"data.transform": "late:late"}), rel=1e-5)
    no_token, evaluated = first_step(own | {"objective.options.least_loss": 100})
    assert no_token == 0 and evaluated > 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": "mine:Lost"}, "cannot load mine:Lost"),
        ({"objective": "mine:NoObjective"}, "must extend one of the objectives"),
        ({"objective": "mine:Simpo"}, "Set dpo, or unset objective"),
        ({"objective": "mine:HardTokens", "objective.options.least": 1}, "'least_loss'"),
        ({"objective": "mine:HardTokens", "objective.options.least_loss": "x"}, "must be a number"),
        ({"dpo.loss": "ipoo"}, "Did you mean 'ipo'"),
        ({"dpo.loss": "simpo", "dpo.loss.options.gama": 1}, "Did you mean 'gamma'"),
        ({"dpo.loss": "simpo", "dpo.reference": "other"}, "uses no reference model"),
        ({"dpo.loss": "ipo", "dpo.loss.reference_free": True}, "for a loss of your own"),
        ({"dpo.loss": "simpo", "execution.live_reference": True}, "with a reference model"),
    ],
)
def test_plan_refuses_what_cannot_work(tmp_path, changes, message):
    experiment = with_own_code(tmp_path, None, "numpy")
    assert message in experiment("plan", *sets(changes), code=2).json["error"]


def test_spelling_out_a_default_moves_no_id_and_another_loss_does(tmp_path):
    experiment = with_own_code(tmp_path / "exp", dpo_run(tmp_path), "numpy")

    def planned(changes):
        return experiment("plan", *sets({"dpo.lora": None} | changes)).run

    usual, simpo = planned({}), planned({"dpo.loss": "simpo"})
    assert planned({"dpo.loss": "DPO", "objective": "dpo"})["id"] == usual["id"] != simpo["id"]
    assert planned({"dpo.loss": "simpo", "dpo.loss.options.gamma": 0.5})["id"] == simpo["id"]
    assert simpo["memory"]["weights"] < usual["memory"]["weights"]
    ipo = planned({"dpo.loss": "ipo"})
    assert not unlike(facts(usual), facts(ipo), "eval/dpo_accuracy")
    assert unlike(facts(usual), facts(ipo), "eval/loss")
    assert unlike(facts(usual), facts(simpo), "eval/dpo_accuracy")


def test_losses_of_other_objectives_or_betas_are_not_compared():
    def measured(changes):
        inputs = {"train": "t", "validation": "v", "lock": "l", "harness": "h"}
        return facts({"spec": tiny.tiny_run().override(changes).to_dict(), "inputs": inputs})

    plain, own = measured({}), measured({"objective": "mine:HardTokens"})
    assert unlike(plain, own, "train/loss") and not unlike(plain, own, "eval/loss")
    same_option = {"dpo.loss": "mine:ipo", "dpo.loss.options.beta": 1}
    assert unlike(*(measured(same_option | {"dpo.beta": beta}) for beta in (0.1, 0.5)))


def test_dpo_does_not_go_on_from_a_state_that_had_no_reference():
    run = tiny.tiny_run().override({"dpo": pf.Dpo()})

    def go_on_from(parent):
        record = {"name": "parent", "spec": parent.to_dict(), "inputs": {}, "lineage": None}
        objective_of(run).check_going_on(record, has_same_base=True)

    go_on_from(run)
    with pytest.raises(pf.InputError, match="a reference that it did not have"):
        go_on_from(run.override({"dpo.loss": "simpo"}))
