import copy
import json
import shutil

import pytest

from pinfold.project.reproduce.results import read_outcome
from pinfold.project.reproduce.verdict import compare, compare_sweeps
from pinfold.store.location import Location
from pinfold.store.runs import NodeFolder
from support.launching import record
from support.repos import pinfold

pytestmark = pytest.mark.engine


@pytest.fixture
def orphan(finished, tmp_path):
    """A run whose store has moved, and whose experiment and data are gone."""
    shutil.copytree(finished.folder / "runs", tmp_path / "store")
    path = tmp_path / "store" / finished.outcome.run["id"]
    file = path / "record.json"
    file.write_text(file.read_text().replace(json.dumps(str(finished.folder))[1:-1], "/gone"))
    assert record(path)["spec"]["data"]["tokenizer"] == "/gone/tokenizer"
    return path


def test_a_run_comes_out_identical_from_its_record_alone(orphan, tmp_path):
    before = (orphan / "record.json").read_bytes()
    verdict = pinfold(tmp_path, "reproduce", orphan).run
    assert (verdict["verdict"], verdict["steps"], verdict["tolerance"]) == ("identical", 12, 0)
    assert (orphan / "record.json").read_bytes() == before


def test_a_one_percent_change_of_rate_is_different_at_its_first_step(orphan, tmp_path):
    stored = record(orphan)
    stored["spec"]["optimizer"]["lr"] *= 1.01
    (orphan / "record.json").write_text(json.dumps(stored))
    verdict = pinfold(tmp_path, "reproduce", orphan, "--steps", 5, "--tolerance", 1e-4, code=1).run
    # The warmup's first step has a rate of zero.
    assert (verdict["verdict"], verdict["first_different_step"]) == ("different", 2)
    assert "step 2 " in verdict["reasons"][0]


def test_the_start_of_a_run_on_another_placement_is_within_tolerance(finished):
    two = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    run = finished("reproduce", "--steps", 9, env=two).run
    assert (run["verdict"], run["id"]) == ("within tolerance", finished.outcome.run["id"])
    assert "devices: 1 -> 2" in run["other_differences"]


def test_what_cannot_be_reproduced_is_named(orphan, tmp_path, experiment):
    assert "no record.json" in pinfold(tmp_path, "reproduce", orphan.parent, code=2).err
    assert (
        "--steps must be at least 1"
        in pinfold(tmp_path, "reproduce", orphan, "--steps", 0, code=2).err
    )
    assert "Not trained yet" in experiment("reproduce", code=2).err
    (data,) = record(orphan)["closure"]["train"].values()
    (orphan.parent / "objects" / data).write_text("edited")
    assert f"{data} is damaged" in pinfold(tmp_path, "reproduce", orphan, code=1).err
    shutil.rmtree(orphan.parent / "objects")
    assert "with its store's objects/" in pinfold(tmp_path, "reproduce", orphan, code=1).err


@pytest.fixture
def pair(finished):
    old = read_outcome(NodeFolder(Location.parse(finished.outcome.run["path"])))
    return old, copy.deepcopy(old)


@pytest.mark.parametrize(
    ("factor", "tolerance", "expected"),
    [
        (1, 0, "identical"),
        (1 + 1e-7, 0, "different"),
        (1 + 1e-5, 1e-4, "within tolerance"),
        (1.001, 1e-4, "different"),
    ],
)
def test_the_three_verdicts(pair, factor, tolerance, expected):
    old, new = pair
    for row in new["curve"][6:]:
        row["train/loss"] *= factor
    verdict = compare(old, new, tolerance)
    assert verdict.verdict == expected
    assert ("step 7 has train/loss" in str(verdict)) == (expected == "different")


@pytest.mark.parametrize(
    ("change", "tolerance", "weights_error", "reason"),
    [
        (lambda run: run["curve"].pop(), 1e-4, None, "step 12"),
        (lambda run: run["curve"].append({"step": 13, "train/loss": 1.0}), 1e-4, None, "step 13"),
        (lambda run: run["curve"][3].update({"eval/loss": None}), 1e-4, None, "step 4"),
        (lambda run: run.update(state="diverged"), 1e-4, None, "ended diverged"),
        (lambda run: run.update(weights_sha256="other"), 0, None, "weights hash to"),
        (lambda run: run.update(weights_sha256="other"), 1e-4, 0.0, "weights hash to"),
        (lambda run: None, 1e-4, 0.01, "exported weights are"),
    ],
)
def test_other_ways_to_differ(pair, change, tolerance, weights_error, reason):
    change(pair[1])
    verdict = compare(*pair, tolerance, weights_error)
    assert verdict.verdict == "different" and reason in str(verdict)


@pytest.mark.parametrize(
    ("then", "now", "expected"),
    [(2.7833e-6, 2.8406e-6, "within tolerance"), (0.0100, 0.0103, "different")],
)
def test_a_measure_of_rounding_may_itself_round_otherwise(pair, then, now, expected):
    """The first pair is exp46's error of bfloat16 weights, on two makes of CPU."""
    for run, value in zip(pair, (then, now), strict=True):
        run["curve"][-1]["eval/weight_error"] = value
    assert compare(*pair, 0.02).verdict == expected


def test_committed_results_must_match_in_their_runs_and_ids(pair):
    old, new = pair
    new["id"], new["facts"]["packages"]["lock"] = "moved", "other"
    moved, gone, added = compare_sweeps(
        [old, old | {"name": "a"}], [new, new | {"name": "b"}], None, True
    )
    assert "its id is now moved" in str(moved) and "lock:" in str(moved)
    assert "no longer" in str(gone) and "new run" in str(added)
    assert compare_sweeps([old], [new], None, False)[0].verdict == "identical"


@pytest.mark.parametrize(
    ("metric", "after", "tolerance", "verdict"),
    [
        ("accuracy", 0.5, None, "identical"),
        ("accuracy", 0.55, None, "within tolerance"),
        ("accuracy", 0.55, 0.0, "different"),
        ("accuracy", 0.7, None, "different"),
        ("loss", 0.5001, None, "within tolerance"),
        ("loss", 0.55, None, "different"),
        ("loss", None, None, "different"),
    ],
)
def test_a_count_may_move_by_its_error_and_a_loss_may_not(metric, after, tolerance, verdict):
    old, new = (
        [{"name": "a", "id": "1", "scores": {f"eval/{metric}": v, f"eval/{metric}_stderr": 0.1}}]
        for v in (0.5, after)
    )
    assert [one.verdict for one in compare_sweeps(old, new, tolerance, False)] == [verdict]
    assert compare_sweeps([], new, tolerance, False) == []
