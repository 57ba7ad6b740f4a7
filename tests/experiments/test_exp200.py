import importlib
import json

import pytest

from support import ROOT
from support.launching import on_this_harness


def test_no_sum_is_in_two_sets_and_every_answer_is_right(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "experiments/exp200")
    sums = importlib.import_module("sums")
    sums.write(tmp_path, digits=2, taught=1500, practised=2000, held_out=256)
    rows = [json.loads(line) for file in tmp_path.glob("*.jsonl") for line in file.open()]
    numbers = [tuple(sorted(map(int, row["prompt"].split("+")))) for row in rows]
    assert len(set(numbers)) == len(rows) == 3756
    for pair, row in zip(numbers, rows, strict=True):
        answered = {"answer": row.get("answer") or row["completion"]}
        assert sums.is_right(f" {sum(pair)}", answered)
        assert not sums.is_right(f"{sum(pair)}0", answered)


@pytest.mark.engine
def test_the_full_scale_plans_on_the_shipped_profiles(tmp_path):
    experiment = on_this_harness("exp200", tmp_path / "exp200")
    for name in ("coreweave", "slurm", "kubernetes", "modal"):
        profile = ROOT / f"shared/clusters/{name}.toml"
        runs = experiment("plan", "--scale", "full", "--cluster", profile).runs
        assert all(run["fits"] for run in runs) and "sampler" in runs[-1]["memory"]
