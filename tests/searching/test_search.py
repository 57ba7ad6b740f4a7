"""`pf.search`, from an experiment's command line."""

import os
import signal
from pathlib import Path

import pytest

import pinfold as pf
from support.launching import curve, finish, is_alive, kept_steps, record, wait_for
from support.pipeline import nodes, pipeline, rewrite
from support.surfaces import attempts_in, surface

TWO_AXES = """
    axes = rates | {"options.width": pf.Linear(start=4, step=1)}
    found = pf.search(bowl(hold=hold), axes, "loss", name="found", max_runs=times)
    return [found.derive({"name": "wide", "options.size": 9})]
"""
ONE_AXIS = 'return [pf.search(bowl(hold=hold), rates, "loss", name="found")]'


def tried(found):
    return [tuple(point["settings"].values()) for point in found["points"]]


def test_it_leaves_a_wrong_range_and_goes_on_when_the_limit_is_raised(tmp_path):
    experiment = surface(tmp_path, TWO_AXES)
    planned = nodes(experiment("plan", "--times", 40))["found"]
    assert (len(planned["grown"]), planned["most"]["nodes"], planned["winner"]) == (3, 40, None)
    assert "found takes at most 40 more" in experiment.text("plan", "--times", 40).out

    early = nodes(experiment("--times", 4))["found"]
    assert (early["winner"], early["confirmed"]) == ("found-rate4e-3-width4", False)
    assert "not confirmed: the search has reached max_runs=4" in early["message"]

    made = nodes(experiment("--times", 40))
    found = made["found"]
    assert (found["winner"], found["confirmed"]) == ("found-rate8e-3-width6", True)
    assert tried(found)[:4] == tried(early) and found["winner_id"] == made[found["winner"]]["id"]
    assert {(r, w) for r in (4e-3, 8e-3, 16e-3) for w in (5, 6, 7)} <= set(tried(found))
    assert made["wide"]["final"]["loss"] == pytest.approx(0.09 + 1)

    before = attempts_in(tmp_path / "runs")
    assert set(before.values()) == {1}
    assert nodes(experiment("--times", 40))["found"] == found
    assert nodes(experiment("status", "--times", 40))["found"] == found
    assert attempts_in(tmp_path / "runs") == before
    assert (
        nodes(experiment("--times", 40, "--max-runs", 1, "--store", "other"))["found"]["id"]
        == found["id"]
    )
    one = nodes(experiment("status", "--times", 40, "--only", "*8e-3-width7"))
    assert list(one) == ["found-rate8e-3-width7"]


def test_another_axis_goes_on_from_the_winner_and_choices_are_all_tried(tmp_path):
    experiment = surface(tmp_path, 'return [pf.search(bowl(), rates, "accuracy", name="found")]')
    first = nodes(experiment())
    body = """
        axes = rates | {"options.kind": ["c", "b", "a"]}
        return [pf.search(bowl(kind="a"), axes, "accuracy", name="found")]
    """
    rewrite(experiment, body)
    planned = nodes(experiment("plan"))
    assert {node["id"] for node in first.values() if node["kind"] == "function"} < {
        node["id"] for node in planned.values()
    }
    new = [name for name, node in planned.items() if node["action"] == "build"]
    assert new == ["found-rate8e-3-kind=c", "found-rate8e-3-kind=b"]
    assert nodes(experiment())["found"]["settings"] == {"options.rate": 8e-3, "options.kind": "b"}


def test_bounds_and_invalid_settings_are_edges_and_seeds_are_averaged(tmp_path):
    body = """
        axes = {
            "options.rate": pf.Geometric(start=2e-3, low=2e-3, high=4e-3),
            "options.size": pf.Geometric(start=1),
        }
        return [pf.search(bowl(noise=1e-4, seed=7), axes, "loss", name="found", seeds=2)]
    """
    made = nodes(surface(tmp_path, body)())
    found = made["found"]
    assert found["winner"] == "found-rate4e-3-size1-seed7" and len(found["grown"]) == 8
    seeds = [made[f"found-rate4e-3-size1-seed{n}"]["final"]["loss"] for n in (7, 8)]
    assert found["mean"] == pytest.approx(sum(seeds) / 2) and seeds[0] != seeds[1]
    assert "at a bound of options.rate" in found["message"]
    assert "size of found-rate4e-3-size0.5-seed7 must be a whole number" in found["message"]


def test_a_failure_stops_the_search_and_is_no_loss(tmp_path):
    experiment = surface(tmp_path, ONE_AXIS.replace("hold=hold", "fails_at=4e-3"))
    found = nodes(experiment(code=1))["found"]
    assert (found["state"], found["winner"], len(found["points"])) == ("failed", None, 3)
    assert found["message"] == "It needs found-rate4e-3, which has failed."


def test_with_nothing_finite_there_is_no_winner(tmp_path):
    body = 'return [pf.search(bowl(), {"options.rate": [1, 2]}, "loss", name="found")]'
    assert "found has no winner: all 2 points diverged" in surface(tmp_path, body)(code=1).err


def held(experiment, tmp_path, *options):
    """Launch until a job of the second round is under way."""
    (hold := tmp_path / "hold").touch()
    launcher = experiment.start("--hold", hold, *options)
    wait_for(lambda: list(tmp_path.glob("hold-*.held")), seconds=60)
    return hold, launcher


def test_a_killed_a_stopped_and_a_detached_search_give_the_same_nodes(tmp_path):
    experiment = surface(tmp_path, ONE_AXIS)
    hold, launcher = held(experiment, tmp_path)
    options = ("--hold", hold)
    assert nodes(experiment("status", *options))["found"]["state"] == "running"
    os.kill(launcher.pid, signal.SIGKILL)
    finish(launcher, code=-signal.SIGKILL)
    wait_for(lambda: nodes(experiment("status", *options))["found"]["state"] != "running")

    detached = experiment("--detach", *options).json["launcher"]["pid"]
    experiment("stop", "--only", "found", *options)
    wait_for(lambda: not is_alive(detached))
    stopped = nodes(experiment("status", *options))
    assert (stopped["found"]["state"], len(stopped)) == ("stopped", 5)

    detached = experiment("--detach", *options).json["launcher"]["pid"]
    hold.unlink()
    wait_for(lambda: not is_alive(detached))
    found = nodes(experiment("status", *options))["found"]
    undisturbed = nodes(experiment("--store", "other", *options))["found"]
    assert (found["id"], found["points"]) == (undisturbed["id"], undisturbed["points"])
    assert found["confirmed"]
    killed, ended, last = pf.Workspace.history(str(tmp_path)).launches
    assert (killed["state"], killed["cost"]["jobs"], ended["cost"]["jobs"]) == ("unfinished", 4, 1)
    assert last["state"] == "done" and "options.rate=0.008" in last["result"]


RUNS = """
    corpus = made("corpus", "split", {"raw": "train.jsonl"}, share=0.2)
    base = tiny.override({"data.train": corpus / "train.jsonl", "checkpoints.keep": 1})
    axes = {"optimizer.lr": pf.Geometric(start=100, factor=100, high=1e4)}
    found = pf.search(base, axes, name="found")
    init = pf.Init(run=found, step=3, load="state")
    return [found.derive({"name": "cool", "train.init": init, "schedule.floor": 0})]
"""


def test_a_search_over_runs_passes_diverged_ones_and_stands_for_its_winner(tmp_path):
    experiment, shorter = pipeline(tmp_path, RUNS), ("--set", "train.steps=9")
    made = nodes(experiment(*shorter))
    found, cool = made["found"], made["cool"]
    winner = made[found["winner"]]
    assert found["left_out"] and {made[name]["state"] for name in found["left_out"]} == {"diverged"}
    assert {run["steps"] for run in made.values() if run["kind"] == "run"} == {9}
    assert kept_steps(winner["path"]) == [3, 9] and curve(cool["path"])[0]["step"] == 4
    assert record(cool["path"])["spec"]["optimizer"]["lr"] == found["settings"]["optimizer.lr"]
    assert record(cool["path"])["lineage"]["id"] == found["winner_id"]

    pf.Workspace.gc([str(tmp_path / "runs")], days=0, delete=True)
    assert nodes(experiment("status", *shorter))["found"] == found
    refused = experiment("--set", "optimizer.lr=1", code=2).err
    assert "found varies optimizer.lr, so --set cannot fix optimizer.lr" in refused
    rewrite(experiment, RUNS.replace("step=3", "step=4").replace("100,", "7,"))
    assert "which will save no checkpoint then" in experiment("plan", code=2).err


BRANCHES = """
    trunk = tiny.override({"checkpoints": pf.Checkpoints(every=1, keep=1), "train.steps": 4})
    rates = {"optimizer.lr": [1e-2]}
    found = pf.search(trunk.override({"train.seed": 1}), rates, name="found")
    cool = trunk.override({"name": "cool", "train.init": pf.Init(run=trunk, step=2)})
    later = found.derive({"name": "later", "train.init": pf.Init(run=found, step=3)})
    return [trunk, found, pf.search(cool, rates, name="a"), pf.search(later, rates, name="b")]
"""


def test_a_run_keeps_the_checkpoint_that_a_later_search_starts_from(tmp_path):
    experiment = pipeline(tmp_path, BRANCHES)
    made = nodes(experiment())
    assert [kept_steps(made[name]["path"]) for name in ("tiny", "found")] == [[2, 4], [3, 4]]
    assert list(nodes(experiment("status", "--only", "a"))) == ["a", "a-lr1e-2"]
    for options, message in [
        (["--only", "a-lr1e-2", "--set", "train.steps=9"], "--set would also change tiny"),
        (["--only", "found", "--from-step", 3], "Pick it with --only"),
    ]:
        assert message in experiment(*options, code=2).err


def test_a_store_that_fails_in_mid_round_does_not_end_the_search(tmp_path):
    body = """
        from pinfold.graph.planning import growth
        from pinfold.nodes.select import measuring

        def fail_once(*arguments):
            measuring.record_faults = growth.record_faults
            raise OSError(5, "Input/output error")

        measuring.record_faults = fail_once
        return pf.search(bowl(), rates, "loss", name="found")
    """
    found = nodes(surface(tmp_path, body)(code=1))["found"]
    assert (found["state"], found["message"]) == ("failed", "found: Input/output error")


def test_a_background_launcher_gets_plain_values_and_knows_a_finished_search(tmp_path):
    body = """
        import enum

        kind = enum.StrEnum("Kind", ["b"]).b
        found = pf.search(tiny.override({"train.steps": 2}), {"optimizer.lr": [1e-5, 1e-2]})
        after = {"train.init": pf.Init(run=found, load="state"), "optimizer.lr": 1e-5}
        corpus = made("corpus", "split", {"raw": "train.jsonl"}, share=0.2)
        more = tiny.override({"name": "more", "data.train": corpus / "train.jsonl", **after})
        return [found, *([bowl(kind=kind), more] if times > 1 else [])]
    """
    experiment = surface(tmp_path, body)
    experiment()
    launcher = experiment("--times", 2, "--detach").json["launcher"]
    wait_for(lambda: not is_alive(launcher["pid"]))
    made = nodes(experiment("status", "--times", 2))
    assert made["base"]["state"] == "done" and made["more"]["step"] == 0
    assert "more goes on from the state of search-tiny" in Path(launcher["log"]).read_text()


@pytest.mark.parametrize("length", [{"train.steps": 4}, {"train.epochs": 1}])
def test_a_limit_in_hours_counts_flops_and_not_the_clock(tmp_path, length):
    body = f"""
        axes = {{"optimizer.lr": pf.Geometric(start=1e-7)}}
        return [pf.search(tiny.override({length}), axes, name="found", max_gpu_hours=float(hold))]
    """
    experiment = pipeline(tmp_path, body)
    [first, *_] = experiment("plan", "--hold", 1).runs
    flops = 2 * pf.Run.from_dict(first["spec"]).flops_per_token * first["tokens"]
    each = flops / (989e12 * 0.15 * 3600)
    outcome = experiment("--hold", 4.5 * each)
    found = nodes(outcome)["found"]
    assert (len(outcome.runs), found["gpu_hours_used"]) == (4, pytest.approx(4 * each))
    assert "not confirmed: the search has reached max_gpu_hours" in found["message"]
    if "train.steps" in length:
        assert "The first point of found takes" in experiment("--hold", each / 2, code=2).err


def test_an_evaluation_is_searched_by_the_settings_of_its_run(tmp_path):
    body = """
        scores = pf.Evaluate(name="scores", model=tiny, texts={"held": "validation.jsonl"})
        axes = {"optimizer.lr": [1e-2, 1e-5, 1e4]}
        found = pf.search(scores, axes, "eval/texts/held/loss", name="found")
        return [found.derive({"name": "more", "train.steps": 2})]
    """
    experiment = pipeline(tmp_path, body)
    most = nodes(experiment("plan"))["found"]["most"]
    assert most["nodes"] == 2 * 100
    made = nodes(experiment())
    assert made["found"]["winner"] == "found-lr1e-2-scores"
    assert made["found"]["left_out"] == ["found-lr10000.0-scores", "found-lr10000.0"]
    assert record(made["more"]["path"])["spec"]["optimizer"]["lr"] == 1e-2


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ('{"optimizer.lr": [1e-3]}, "eval/los", highest=False', "will have no eval/los"),
        ('{"data.validation": ["validation.jsonl", "words.txt"]}', "cannot compare"),
    ],
)
def test_plan_refuses_a_search_that_could_not_choose(tmp_path, axes, message):
    assert message in pipeline(tmp_path, f"return [pf.search(tiny, {axes})]")("plan", code=2).err


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        ({}, {}, "takes axes by path"),
        ({"optimizer.rate": [1]}, {}, "no setting 'optimizer.rate'"),
        ({"optimizer.rate": pf.Geometric(start=1)}, {}, "no setting 'optimizer.rate'"),
        ({"optimizer.lr": 1e-3}, {}, "must be a pf.Geometric, a pf.Linear or a list"),
        ({"optimizer.lr": {1e-3, 1e-2}}, {}, "must be a pf.Geometric"),
        ({"optimizer.lr": [1e-2, -1]}, {}, "must be at least 0|must be above 0"),
        ({"optimizer.lr": [1, 1.0]}, {}, "lists 1.0 2 times"),
        ({"train.seed": [0, 1]}, {}, "pass seeds="),
        ({"execution.microbatch": [1, 2]}, {}, "cannot change a result"),
        ({"schedule.warmup": pf.Linear(start=2, step=1)}, {}, "schedule.warmup must be"),
        ({"optimizer.lr": [1]}, {"seeds": 5, "max_runs": 4}, "needs 5 runs for one point"),
        ({"optimizer.lr": [1]}, {"metric": "score"}, "Pass highest="),
        ({"optimizer.lr": [1]}, {"metric": "throughput/mfu"}, "depends on the clock"),
        (
            {f"optimizer.{n}": [k / 99 for k in range(1, 30)] for n in ("lr", "eps", "beta1")},
            {},
            "limit is 10,000",
        ),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(run, axes, options, message):
    with pytest.raises(pf.InputError, match=message):
        pf.search(run, axes, **options)


@pytest.mark.system
def test_the_report_draws_the_grid_and_reproduce_makes_grown_nodes_again(tmp_path, browser):
    body = """
        axes = {"options.rate": pf.Geometric(start=0.032, factor=4), "options.kind": ["a", "b"]}
        found = pf.search(bowl(noise=0.01), axes, "loss", name="found")
        return [pf.compare(baseline=bowl(noise=0.01), candidate=found, metric="loss", seeds=2)]
    """
    experiment = surface(tmp_path, body)
    experiment()
    browser.get(Path(experiment("report").json["output"]).as_uri())
    assert "found is better than base" in browser.find_element("id", "growing").text
    traces = browser.execute_script("return document.querySelector('.plot').data")
    drawn = {trace["name"]: list(zip(trace["x"], trace["y"], strict=True)) for trace in traces}
    assert drawn["path"] == [(0.032, "a"), (0.008, "a"), (0.008, "b")]
    assert (drawn["winner"], drawn["diverged"]) == ([(0.008, "b")], [(0.128, "a")])
    assert len(drawn["tried"]) == 6 and browser.get_log("browser") == []

    again = experiment("reproduce", "--only", "found-rate8e-3-*").json
    assert (again["verdict"], len(again["artifacts"])) == ("identical", 2)
