"""Rounding is within `reproduce`'s tolerances, and a wrong run is not."""

import copy
import json

import pytest

from pinfold.project.reproduce.remaking import export_distance
from pinfold.project.reproduce.results import read_outcome
from pinfold.project.reproduce.tolerances import TOLERANCES
from pinfold.project.reproduce.verdict import compare, usual_tolerance
from pinfold.store.runs import NodeFolder
from support import chat
from support.launching import on_both_engines
from support.pipeline import pipeline

ROW = {
    "tokens": 512,
    "train/loss": 0.6,
    "train/lr": 0.01,
    "train/grad_norm": 2.0,
    "train/dpo_accuracy": 0.5,
    "train/dpo_near_ties": 0.0,
    "train/dpo_margin_policy": 3.0,
    "train/dpo_chosen_reward": 0.5,
    "eval/tasks/quiz/accuracy": 0.5,
}
RUN = {"name": "a", "id": "a", "state": "done", "placements": []}
DPO, RL, TEXT = {"dpo.beta": 0.1}, {"dpo": None, "rl.kl": 0}, {"dpo": None}


def verdict_after(changes, precision, row=ROW, settings=DPO):
    curve = [row | {"step": step} for step in range(1, 21)]
    old = RUN | {"curve": curve, "facts": {"settings": settings}}
    new = copy.deepcopy(old)
    new["curve"][9].update(changes)
    return compare(old, new, TOLERANCES[precision]).verdict


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("metric", [name for name in ROW if "near_ties" not in name])
def test_every_metric_has_a_tolerance_that_one_wrong_step_fails(metric, precision):
    factor = 1.25 if "accuracy" in metric else 1.001 if metric in ("tokens", "train/lr") else 1.1
    assert verdict_after({metric: ROW[metric] * factor}, precision) == "different"


@pytest.mark.parametrize(("ties", "verdict"), [(0.25, "within tolerance"), (0.125, "different")])
def test_dpo_accuracy_may_move_by_the_pairs_that_are_nearly_tied(ties, verdict):
    changes = {"train/dpo_accuracy": 0.75, "train/dpo_near_ties": ties}
    assert verdict_after(changes, "float32") == verdict


@pytest.mark.parametrize(
    "metric",
    ["train/loss", "train/sampler_gap", "eval/kl", "train/teacher_kl", "eval/right_reward"],
)
def test_only_in_rl_may_a_metric_be_zero_but_for_rounding(metric):
    def verdict(value, settings):
        return verdict_after({metric: value}, "float32", {metric: 3e-9}, settings)

    assert verdict(-2e-9, RL) == "within tolerance"
    assert verdict(0.02, RL) == verdict(-2e-9, TEXT) == verdict(-2e-9, DPO) == "different"


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "name", ["spectral_gap", "kl", "aux_kl", "reward", "my_reward", "my_margin_", "near_ties"]
)
def test_a_metric_of_the_experiment_is_not_loosened_by_its_name(name, precision):
    row, factor = {f"train/{name}": 0.01, "train/loss": 1.0}, 1 + 2 * TOLERANCES[precision]
    for metric in row:
        assert verdict_after({metric: row[metric] * factor}, precision, row, TEXT) == "different"


PLANTED = """
    base = tiny.override({"train.precision": "bfloat16"})
    changes = {
        "right": {},
        "rounded": {"execution.microbatch": 1, "suffix": "otherwise"},
        "rate": {"optimizer.lr": base.optimizer.lr * 1.01},
        "order": {"data.seed": 5},
        "moment": {"optimizer.beta2": 0.5},
        "loss": {"dpo.beta": 0.33} if base.dpo else {"optimizer.weight_decay": 1.0},
    }
    return [base.override(one | {"name": name}) for name, one in changes.items()]
"""


@on_both_engines
@pytest.mark.parametrize("objective", ["lm", "dpo"])
def test_in_bfloat16_planted_faults_differ_and_rounding_does_not(tmp_path, framework, objective):
    experiment = pipeline(tmp_path, PLANTED, framework)
    if objective == "dpo":
        engine = {"engine": "torch", "execution.compile": False} if framework != "levanter" else {}
        run = chat.dpo_run(tmp_path).override(engine)
        (tmp_path / "run.json").write_text(json.dumps(run.to_dict()))
    right, *others = (NodeFolder.open(one["path"]) for one in experiment().runs)
    old = read_outcome(right)
    verdicts = [
        compare(old, read_outcome(one), usual_tolerance(old), export_distance(right, one)).verdict
        for one in others
    ]
    assert verdicts == ["within tolerance", *["different"] * 4]
