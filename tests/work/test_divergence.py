import math
import random

import pytest

from pinfold.nodes.train.work.divergence import DivergenceGuard
from support.launching import curve, kept_steps, on_every_engine, record
from support.tiny import tiny_run


def watch(losses, **changes):
    """The step at which the guard ends the run, and the last step that it vouches for."""
    guard = DivergenceGuard(tiny_run().override({"train.steps": 1000, **changes}), first_step=0)
    for step, loss in enumerate(losses, 1):
        if guard.observe({"step": step, "train/loss": loss, "train/grad_norm": 1.0}):
            return step, guard.good_step
    return None


@pytest.mark.parametrize("seed", range(20))
def test_a_noisy_curve_with_spikes_that_recover_is_left_alone(seed):
    draws = random.Random(seed)
    losses = [3 + 5 * math.exp(-step / 80) + draws.gauss(0, 0.5) for step in range(1000)]
    losses[0] -= 2
    losses[400:440] = [9.0] * 40
    assert watch(losses) is None


def test_a_sustained_climb_ends_the_run():
    losses = [3.0] * 100 + [4.5] * 100
    assert watch(losses) == (150, 99)
    assert watch(losses, **{"divergence.patience": 7}) == (107, 99)
    assert watch(losses, **{"divergence.margin": 2}) is None
    assert watch(losses, **{"divergence.margin": None}) is None


def test_a_slow_climb_cannot_drag_the_level_up_with_it():
    assert watch([3 + step / 200 for step in range(1000)]) is not None


@pytest.mark.parametrize("bad", [math.nan, math.inf, None])
def test_a_loss_that_is_not_finite(bad):
    skipping = {"optimizer.skip_nonfinite": True}
    assert watch([3.0, 3.0, bad]) == (3, 1)
    assert watch([3.0, bad] * 200, **skipping) is None
    assert watch([3.0] * 9 + [bad] * 200, **skipping) == (59, 8)


@on_every_engine
def test_runs_that_really_diverge_stop_and_the_sweep_goes_on(experiment, finished):
    sweep = [
        "--rates",
        "1e30,10,1e-2",
        "--set",
        "checkpoints.every=1",
        "--set",
        "checkpoints.keep=1",
    ]
    overflowed, climbed, healthy = experiment(*sweep, code=1).runs
    assert "not finite" in overflowed["message"] and "up from" in climbed["message"]
    for run in (overflowed, climbed):
        assert run["state"] == "diverged" and run["step"] < 12 and not run["exports"]
        (kept,) = kept_steps(run["path"])
        assert curve(run["path"])[kept]["train/loss"] < math.log(32) + 1
    assert healthy["weights_sha256"] == finished.outcome.run["weights_sha256"]

    assert experiment(*sweep, code=1).runs[0]["state"] == "diverged"
    assert len(record(overflowed["path"])["attempts"]) == 1


@pytest.mark.engine
def test_a_climb_too_late_to_judge_is_reported_and_keeps_its_last_good_checkpoint(experiment):
    late = ["--rates", "10", "--set", "divergence.patience=20", "--set", "checkpoints.keep=1"]
    assert experiment(*late, code=1).run["state"] == "diverged"
    run = experiment(*late, "--set", "train.steps=4").run
    assert "ended with its loss high" in run["message"]
    assert kept_steps(run["path"]) == [0, 4]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("steps", [100, 1000])
def test_a_loss_of_the_experiments_own_is_held_against_its_own_noise(seed, steps):
    draws, own = random.Random(seed), {"loss": "mine:term", "train.steps": steps}
    losses = [draws.gauss(100, 10) for _ in range(steps)]
    assert watch(losses, **own) is None
    assert watch(losses[: steps // 2] + [400.0] * (steps // 2), **own)[1] == steps // 2 - 1


def test_the_jumps_of_a_blow_up_are_not_taken_for_noise():
    own = {"loss": "mine:term"}
    at_once = [3.5, 3.5, 94.5, 189.2, 131.4, 96.3, 67.5, 34.7, 27.4, 15.9, 14.0, 8.0]
    assert watch(at_once, **own, **{"train.steps": 12}) == (7, 1)
    later = [3.0, 3.1] * 100 + [7.0, 11.0] * 200
    assert watch(later, **own, **{"train.steps": 4000}) == (400, 199)


def test_a_run_that_ends_in_a_blow_up_has_diverged():
    assert watch([3.0] * 990 + [9.0] * 10) == (1000, 989)
    assert watch([3.0] * 998 + [9.0] * 2) is None
