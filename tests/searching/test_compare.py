"""`pf.compare`, from an experiment's command line."""

import pytest
from scipy import stats

import pinfold as pf
from support.launching import record
from support.pipeline import nodes, pipeline, rewrite
from support.surfaces import surface

SEEDS = [1000, 1001, 1002]


def test_runs_are_paired_by_seed_and_the_figures_are_scipys(tmp_path):
    body = """
        muon = tiny.override({"name": "muon", "optimizer.lr": 3e-2})
        return [pf.compare(name="muon", baseline=tiny, candidate=muon, seeds=3)]
    """
    experiment = pipeline(tmp_path, body)
    made = nodes(experiment())
    sides = [[made[f"{side}-seed{n}"] for n in SEEDS] for side in ("muon", "tiny")]
    assert [record(run["path"])["spec"]["train"]["seed"] for run in sides[0]] == SEEDS
    theirs = stats.ttest_rel(*([run["final"]["eval/loss"] for run in side] for side in sides))
    low, high = theirs.confidence_interval()
    expected = {"difference": (low + high) / 2, "low": low, "high": high, "p": theirs.pvalue}
    assert (made["muon"]["final"], made["muon"]["verdict"]) == (pytest.approx(expected), "better")
    assert "muon is better than tiny" in experiment.text("status").out
    assert "muon varies train.seed" in experiment("--set", "train.seed=1", code=2).err
    assert "makes two sides of muon the same" in experiment("--set", "optimizer.lr=1", code=2).err

    rewrite(experiment, body.replace("3e-2", "1e4"))
    broken = nodes(experiment())["muon"]
    assert (broken["verdict"], broken["final"]["p"]) == ("worse", None)
    assert broken["diverged"] == [f"muon-seed{n}" for n in SEEDS]
    assert "muon-seed1000, muon-seed1001, muon-seed1002" in broken["message"]


def test_searches_are_compared_on_seeds_that_they_have_not_seen(tmp_path):
    body = """
        axes = {"options.rate": pf.Geometric(start=8e-3)}
        old, new, same = (
            pf.search(bowl(noise=0.01, shift=shift), axes, "loss", name=name)
            for name, shift in {"old": 0, "new": -1, "same": 1e-6}.items()
        )
        sides = {"baseline": old, "candidate": [new, same]}
        return [pf.compare(name="verdict", **sides, metric="loss", seeds=3)]
    """
    experiment = surface(tmp_path, body)
    assert nodes(experiment("plan"))["verdict"]["most"]["nodes"] == 3 * 100 + 3 * 3
    made = nodes(experiment())
    verdict = made["verdict"]
    assert verdict["seeds"] == SEEDS and verdict["verdict"] == "better"
    options = record(made["new-seed1001"]["path"].removesuffix("/out"))["spec"]["options"]
    assert (options["rate"], options["seed"]) == (8e-3, 1001)
    new, same = verdict["comparisons"]
    assert (new["verdict"], same["verdict"]) == ("better", "unclear") and same["seeds_needed"] > 3
    alone = stats.ttest_rel(new["candidate_values"], new["baseline_values"]).pvalue
    assert verdict["final"]["new/p"] == pytest.approx(2 * alone)
    assert f"About {same['seeds_needed']:,} seeds would settle" in verdict["message"]


def test_lists_are_paired_by_position_and_no_result_counts_twice(tmp_path):
    body = """
        def given(side, values):
            return [own("given", f"{side}{n}", options={"value": v}) for n, v in enumerate(values)]

        sides = {"baseline": given("a", [1, 2, 3, 4]), "candidate": given("b", [3, 4.5, 5, None])}
        return [pf.compare(**sides, metric="loss", highest=True)]
    """
    experiment = surface(tmp_path, body)
    comparison = nodes(experiment())["comparison"]
    assert comparison["final"]["difference"] == pytest.approx(6.5 / 3)
    assert (comparison["verdict"], comparison["diverged"]) == ("unclear", ["b3"])
    rewrite(experiment, body.replace("[1, 2, 3, 4]", "[1, 1, 3, 4]"))
    assert "would count one result twice: a0 and a1" in experiment(code=2).err


def test_sides_of_one_name_and_their_unseeded_parents_are_told_apart(tmp_path):
    body = """
        short = tiny.override({"train.steps": 2})
        parents = pf.sweep(short, {"optimizer.lr": [1e-2, 2e-2]})
        old, new = (short.override({"train.init": pf.Init(run=parent)}) for parent in parents)
        return [pf.compare(name="c", baseline=old, candidate=new, seeds=2)]
    """
    comparison = nodes(pipeline(tmp_path, body)())["c"]
    assert comparison["grown"][1:3] == ["c-baseline-seed1001", "c-candidate-seed1000"]
    assert "tiny-lr1e-2 and tiny-lr2e-2 had one seed" in comparison["message"]


def test_evaluations_on_a_made_set_are_compared_by_seeding_their_runs(tmp_path):
    body = """
        held = made("corpus", "split", {"raw": "validation.jsonl"}, share=0.5) / "train.jsonl"
        runs = pf.sweep(tiny.override({"train.steps": 3}), {"optimizer.lr": [1e-4, 3e-2]})
        old, new = (pf.Evaluate(name=f"of-{r.name}", model=r, texts={"held": held}) for r in runs)
        return [pf.compare(baseline=old, candidate=new, metric="eval/texts/held/loss", seeds=2)]
    """
    outcome = pipeline(tmp_path, body)()
    assert [record(run["path"])["spec"]["train"]["seed"] for run in outcome.runs] == SEEDS[:2] * 2
    assert nodes(outcome)["comparison"]["final"]["difference"] < 0


def test_plan_refuses_sides_that_are_not_scored_alike(tmp_path):
    body = """
        other = tiny.override({"name": "other", "data.validation": "words.txt"})
        sides = [pf.search(run, {"optimizer.lr": [1e-2, 1e-3]}) for run in (tiny, other)]
        return [pf.compare(baseline=sides[0], candidate=sides[1])]
    """
    assert "the data that they are scored on" in pipeline(tmp_path, body)("plan", code=2).err


def test_a_comparison_that_makes_no_sense_is_refused(run):
    scores = pf.Evaluate(name="scores", model="folder", texts={"held": "held.txt"})
    for options, message in [
        ({"seeds": 1}, "seeds must be at least 2"),
        ({"candidate": "muon"}, "is a node or a list of nodes"),
        ({"candidate": []}, "1 to 100 candidates"),
        ({"candidate": [run, run]}, "share a name"),
        ({"candidate": scores}, "scores has no seed to vary"),
        ({"baseline": [run, run]}, "on both sides, or on neither"),
        ({"baseline": [run, run], "candidate": [run]}, "have 2 and 1 nodes"),
        ({"baseline": [run, run], "candidate": [run, run], "seeds": 5}, "Leave out seeds"),
    ]:
        with pytest.raises(pf.InputError, match=message):
            pf.compare(**{"baseline": run, "candidate": run} | options)
    with pytest.raises(pf.InputError, match="has a verdict and no output"):
        pf.Init(run=pf.compare(baseline=run, candidate=run))
