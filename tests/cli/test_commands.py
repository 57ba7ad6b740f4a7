"""`pinfold diff`, `list` and `gc`, and secrets."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from pinfold.store.claims import Claim
from pinfold.store.location import Location
from pinfold.store.runs import Store
from support.launching import kept_steps, record
from support.repos import commit, pinfold, replace_in


@pytest.fixture
def store(finished, tmp_path):
    return shutil.copytree(finished.folder / "runs", tmp_path / "store")


def twin(store, original, run_id, **fields):
    copy = shutil.copytree(store / original, store / run_id)
    for marks in copy.glob("checkpoints/*/started-from"):
        shutil.rmtree(marks)
    (copy / "record.json").write_text(json.dumps(record(copy) | {"id": run_id} | fields))
    return copy


def test_diff_of_two_runs_shows_only_what_differs(finished, store):
    ours = store / finished.outcome.run["id"]
    assert pinfold(store, "diff", ours, ours).json["differences"] == []
    other = record(ours)
    other["spec"]["model"]["layers"] = 4
    other["spec"]["execution"]["microbatch"] = 1
    other["inputs"]["train"] = "f" * 64
    other["final"]["eval/loss"] = 1.5
    theirs = twin(store, ours.name, "1" * 16, **other)
    found = pinfold(store, "diff", ours, theirs).json["differences"]
    assert [(d["section"], d["name"], d["b"]) for d in found] == [
        ("settings", "model.layers", 4),
        ("data", "train", "f" * 64),
        ("results", "eval/loss", 1.5),
    ]


def test_list_survives_damage_and_counts_commits_behind(monorepo, store, finished):
    folder = monorepo / "experiments/exp108"
    for name in ("one", "two"):
        (monorepo / "lib" / name).touch()
        commit(monorepo, name)
    commit(monorepo, "Not in lib/")
    shutil.move(store, folder / "runs")
    (twin(folder / "runs", finished.outcome.run["id"], "1" * 16) / "record.json").write_text("[")
    (folder / "results/laptop.json").write_text('{"format": 2}')
    (monorepo / "experiments/bad").mkdir()
    (monorepo / "experiments/bad/pyproject.toml").write_text("[")
    bad, good = pinfold(monorepo, "list").json["experiments"]
    assert "not valid TOML" in bad["problems"][0]
    assert (good["behind"], good["runs"]) == (2, {"done": 1, "failed": 1})
    assert len(good["results"]["smoke"]) == 3
    newer, damaged = good["problems"]
    assert "laptop.json has format 2" in newer and "record.json is damaged" in damaged


def test_gc_lists_first_and_spares_what_is_live_exported_or_started_from(
    finished, store, empty_cache
):
    original = finished.outcome.run["id"]
    old, parent, marked, live = (twin(store, original, digit * 16) for digit in "1234")
    twin(store, original, "5" * 16, lineage={"id": parent.name, "step": 9}).joinpath(
        "checkpoints/step-9/checkpoint.json"
    ).unlink()
    shutil.rmtree(store / original)
    Store.open(str(store)).run(marked.name).checkpoints.protect(9, "elsewhere")
    (live / "record.json").write_text(json.dumps(record(live) | {"state": "running"}))
    claim = Claim.acquire(Location.parse(live / "claims"))
    used, unused, recent = (
        empty_cache / n for n in (record(old)["caches"][0], "tokens/a", "tokens/b")
    )
    for entry in (used, unused, recent, store / "objects/loose"):
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text("x")
        if entry != recent:
            os.utime(entry, (0, 0))

    def garbage(*options):
        return {
            Path(i["path"]) for i in pinfold(store, "gc", "--store", store, *options).json["items"]
        }

    assert garbage() == {old / "checkpoints/step-9", unused}
    assert kept_steps(old) == [9, 12] and unused.exists()
    assert garbage("--delete") == {old / "checkpoints/step-9", unused}
    assert (
        kept_steps(old) == [12] and (old / "hf/model.safetensors").exists() and not unused.exists()
    )
    assert all(kept_steps(run) == [9, 12] for run in (parent, marked, live))
    claim.release()
    assert garbage() == {store / "objects/loose"}
    assert "is not a store" in pinfold(store, "gc", "--store", store / "objects", code=2).err


LEAKY = """
import os, sys
if any("pinfold.worker" == argument for argument in sys.orig_argv):
    import pinfold.nodes.train.work.exporting as exporting

    def leak(*_):
        os.write(2, f"from C: {os.environ['LAB_PASS']}\\n".encode())
        raise RuntimeError(f"401 for {os.environ['HF_TOKEN']}")

    exporting.write_export = leak
"""


def test_a_planted_token_reaches_no_store_log_or_output(experiment, tmp_path):
    """Even when a library prints it, and puts it in an error."""
    planted = {"HF_TOKEN": "s3cr3t-token-0123", "LAB_PASS": "s3cr3t-pass-4567"}
    planted |= {"JAX_SOME_FLAG": f"--auth={planted['HF_TOKEN']}", "WANDB_API_KEY": "s3cr3t00" * 5}
    (tmp_path / "sitecustomize.py").write_text(LEAKY)
    (tmp_path / "lab.toml").write_text('secrets = ["LAB_PASS"]')
    options = ["--cluster", tmp_path / "lab.toml", "--trackers", "wandb"]
    assert "export LAB_PASS" in experiment(*options, code=2).err
    env = planted | {"PYTHONPATH": str(tmp_path), "WANDB_MODE": "offline"}
    outcome = experiment(*options, env=env, code=1)
    assert "401 for $HF_TOKEN" in outcome.run["message"]
    log = experiment("logs").run["log"]
    assert "from C: $LAB_PASS" in log and "401 for $HF_TOKEN" in log
    stored = [file for file in (experiment.folder / "runs").rglob("*") if file.is_file()]
    assert [file for file in stored if b"s3cr3t" in file.read_bytes()] == []
    assert "s3cr3t" not in outcome.out + outcome.err

    replace_in(
        experiment.folder / "launch.py", "import json", f"import json  # {planted['HF_TOKEN']}"
    )
    assert "launch.py holds the value of HF_TOKEN" in experiment(env=planted, code=2).err
    replace_in(experiment.folder / "launch.py", planted["HF_TOKEN"], "hf_" + "aB3" * 12)
    assert re.search(r"launch.py:\d: This holds a known kind of key", experiment(code=2).err)
    (tmp_path / "lab.toml").write_text('secrets = ["hf_value"]')
    assert "never values" in experiment(*options, code=2).err


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("record.json", {"closure": None}, "is damaged"),
        ("record.json", {"lineage": 3}, "is damaged"),
        ("record.json", {"attempts": [{"outcome": "done", "hardware": None}]}, "is damaged"),
        ("claims/1", {"format": 2}, "a newer pinfold"),
        ("claims/1", {"released": False, "renewed": None}, "Launch it again"),
    ],
)
def test_damage_inside_a_file_is_reported_and_gc_leaves_the_run_alone(
    finished, store, file, changes, message
):
    path = store / finished.outcome.run["id"]
    (path / "record.json").write_text(json.dumps(record(path) | {"state": "running"}))
    (path / file).write_text(json.dumps(json.loads((path / file).read_text()) | changes))
    assert message in finished("status", "--store", store).run["message"]
    assert pinfold(store, "gc", "--store", store).json["items"] == []
