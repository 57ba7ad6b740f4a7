"""Choosing among seeds, going on from a winner, and branching from a run's middle."""

import pytest

from support.guarding import with_module
from support.launching import curve, kept_steps, record
from support.pipeline import nodes, pipeline, rewrite

SCORE = """\
LOSSES = {1: [3.0, 3.2, 3.1], 2: [2.0, 4.0, 4.5], 3: [1.0, None, 1.0]}

def score(out, rate: int, seed: int, scale: int = 1):
    (out / "rate.txt").write_text(f"{rate} {seed}")
    loss = LOSSES[rate][seed]
    return {"loss": loss and loss * scale, "rate": rate}

def copy(out, made):
    rate, seed = map(int, (made / "rate.txt").read_text().split())
    return {"loss": LOSSES[rate][seed]}
"""


def test_best_compares_means_over_seeds_and_derive_takes_the_winners_options(tmp_path):
    body = """
        grid = [{"rate": rate, "seed": seed} for rate in (3, 2, 1) for seed in range(3)]
        scores = [own("score", "r{rate}-s{seed}".format(**one), options=one) for one in grid]
        copies = [own("copy", f"of-{one.name}", inputs={"made": one}) for one in scores[3:]]
        winner = pf.best(scores, "loss", name="winner")
        return [
            winner.derive({"name": "doubled", "options.scale": 2}),
            pf.best(copies, "loss", name="downstream"),
            pf.best(scores[3:6][::-1], "loss", name="seed"),
        ]
    """
    found = nodes(with_module(tmp_path, SCORE, body)())
    assert (found["winner"]["winner"], found["winner"]["mean"]) == ("r1-s0", pytest.approx(3.1))
    assert "best mean loss over 3 seeds, 3.1000" in found["winner"]["message"]
    assert found["doubled"]["final"] == {"loss": 6.0, "rate": 1}
    assert (found["downstream"]["winner"], found["seed"]["winner"]) == ("of-r1-s0", "r2-s0")


GOING_ON = """
    base = tiny.override({"train.steps": 6, "schedule": pf.Schedule(shape="constant")})
    winner = pf.best(pf.sweep(base, {"optimizer.lr": [1e-2, 1e-5, 5e-2]}), name="winner")
    more = {"name": "more", "train.steps": 9, "train.init": pf.Init(run=winner, load="state")}
"""


def test_a_derived_run_goes_on_at_the_winners_rate(tmp_path):
    experiment = pipeline(tmp_path, GOING_ON + "    return [winner.derive(more)]")
    assert experiment("plan").runs[-1]["provisional"]
    found = nodes(experiment())
    assert found["winner"]["winner"] == "tiny-lr5e-2"
    assert [row["train/lr"] for row in curve(found["more"]["path"])] == pytest.approx([5e-2] * 3)

    # The first candidate's rate, which the node holds until the winner is known.
    lowered = nodes(experiment("--only", "more", "--set", "optimizer.lr=1e-2"))["more"]
    assert record(lowered["path"])["spec"]["optimizer"]["lr"] == 1e-2

    rewrite(experiment, GOING_ON + "    return [base.override(more | {'optimizer.lr': 5e-2})]")
    assert nodes(experiment("status"))["more"]["id"] == found["more"]["id"]


def test_a_winners_state_under_other_settings_is_refused(tmp_path):
    body = GOING_ON + "    return [base.override(more | {'optimizer.lr': 0.01 * times})]"
    experiment = pipeline(tmp_path, body)
    assert "the winner will have another. Make it with `derive`" in (
        experiment("--times", 3, code=2).err
    )
    assert not (tmp_path / "runs").exists()
    message = nodes(experiment(code=1))["more"]["message"]
    assert "optimizer.lr = 0.01, and the winner, tiny-lr5e-2, has 0.05" in message


def test_no_later_change_or_stage_falls_back_to_another_candidates_rate(tmp_path):
    body = """
    first = winner.derive(more)
    section = first.replace(name="section", optimizer=first.optimizer.replace(beta1=0.8))
    last = {"name": "last", "train.steps": 12, "train.init": pf.Init(run=first, load="state")}
    return [section, base.override(last), first.override(last | {"name": "right"})]
"""
    found = nodes(pipeline(tmp_path, GOING_ON + body)(code=1))
    assert 'by paths such as "optimizer.lr"' in found["section"]["message"]
    assert "optimizer.lr = 0.01, and the winner, more, has 0.05" in found["last"]["message"]
    assert found["right"]["final"]["train/lr"] == pytest.approx(0.05)


def test_the_steps_of_one_run_are_no_seeds(tmp_path):
    body = """
        runs, held = pf.sweep(tiny, {"optimizer.lr": [1e-2, 5e-2]}), {"held": "validation.jsonl"}
        grid = [(f"at-{n}-{step}", run, step) for n, run in enumerate(runs) for step in (3, 12)]
        scores = [pf.Evaluate(name=n, model=run, step=step, texts=held) for n, run, step in grid]
        return [pf.best(scores, "eval/texts/held/loss", name="winner")]
    """
    assert nodes(pipeline(tmp_path, body)())["winner"]["seeds"] == ["at-1-12"]


BRANCH = """
    trunk = tiny.override({"checkpoints.every": 2, "checkpoints.keep": 1})
    init = pf.Init(run=trunk, step=times, load="state")
    return [trunk.override({"name": "branch", "train.init": init, "schedule.floor": 0.5})]
"""


def test_a_checkpoint_that_a_planned_node_needs_is_kept(tmp_path):
    experiment = pipeline(tmp_path, BRANCH)
    trunk = experiment("--times", 4, "--only", "tiny").run
    assert kept_steps(trunk["path"]) == [4, 12]
    assert curve(nodes(experiment("--times", 4))["branch"]["path"])[0]["step"] == 5


def test_from_step_deletes_nothing_that_was_not_meant(tmp_path):
    experiment = pipeline(tmp_path, BRANCH)
    every = ["--times", 4, "--set", "checkpoints.keep=none"]
    trunk = nodes(experiment(*every))["tiny"]
    assert "has read" in experiment(*every, "--only", "tiny", "--from-step", 2, code=2).err
    rewrite(experiment, "return pf.sweep(tiny, {'optimizer.lr': [1e-2, 2e-2]})")
    assert "would take 2 runs back" in experiment("--from-step", 2, code=2).err
    assert kept_steps(trunk["path"]) == [0, 2, 4, 6, 8, 10, 12]


def test_a_launch_that_forgets_keep_prunes_nothing_that_was_kept(tmp_path):
    experiment = pipeline(tmp_path, "return [tiny.override({'checkpoints.every': 1})]")
    experiment("--set", "checkpoints.keep=none", "--stop-at", 5, code=None)
    assert kept_steps(experiment().run["path"]) == [0, 1, 2, 3, 4, 5, 11, 12]


@pytest.mark.parametrize(
    ("step", "why"), [(5, "will save no checkpoint then"), (14, "goes from step 0 to step 12")]
)
def test_a_checkpoint_that_will_never_be_written_is_refused_by_plan(tmp_path, step, why):
    said = pipeline(tmp_path, BRANCH)("plan", "--times", step, code=2).err
    assert f"branch needs step {step} of tiny, which {why}" in said


def test_a_checkpoint_that_an_unfinished_run_has_pruned_is_refused_by_plan(tmp_path):
    experiment = pipeline(tmp_path, BRANCH)
    experiment("--times", 10, "--only", "tiny", "--stop-at", 8, code=None)
    assert "has already pruned" in experiment("plan", "--times", 2, code=2).err
