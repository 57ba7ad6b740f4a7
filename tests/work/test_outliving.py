"""One real run, through every kind of damage that it can outlive."""

import os
import shutil
from pathlib import Path

import pytest

from support import flip, tiny
from support.launching import curve, finish, record, sharing_compiled_programs
from support.repos import pinfold

pytestmark = pytest.mark.engine


def test_a_run_outlives_gc_edits_and_damage_with_the_same_weights(
    experiment, finished, hooks, tmp_path, monkeypatch
):
    clean, tokenizer = finished.outcome.run, experiment.folder / "tokenizer"
    other_store = shutil.copytree(finished.folder / "runs", tmp_path / "other")
    # Its own cache, since it will be damaged. Compiled programs stay shared, for speed.
    (cache := tmp_path / "cache").mkdir()
    for name, value in sharing_compiled_programs().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PINFOLD_CACHE", str(cache))
    (other_store / clean["id"] / "record.json").write_text("")  # So that it names no cache entry.

    hooks.hold(2)
    launcher = experiment.start("--stop-at", 8, env=hooks.env)
    hooks.await_held()
    (unused := cache / "tokens/unused").mkdir()
    entries = set(cache.glob("*/*/summary.json"))
    pinfold(tmp_path, "gc", "--store", other_store, "--days", 0, "--delete")
    assert entries and set(cache.glob("*/*/summary.json")) == entries and not unused.exists()
    hooks.release()
    path = Path(finish(launcher).run["path"])

    for file in cache.glob("tokens/*/*/tokens"):
        flip(file)
    lines = (path / "metrics.jsonl").read_text().splitlines(keepends=True)
    (path / "metrics.jsonl").write_text("".join(lines[:2]) + lines[2][:9])
    hooks.hold(1)
    launcher = experiment.start(env=hooks.env)
    hooks.await_held()
    tiny.write_tokenizer(tokenizer, tiny.WORDS[::-1])
    hooks.release()
    outcome = finish(launcher)
    run = outcome.run
    assert "is built again" in outcome.err and "missing steps 3 to 8" in run["message"]
    assert (run["state"], run["weights_sha256"]) == ("done", clean["weights_sha256"])
    assert run["final"]["tokens"] == clean["final"]["tokens"]
    assert curve(path) == [row for row in curve(clean["path"]) if not 3 <= row["step"] <= 8]
    assert record(path)["curve"]["gaps"] == [[3, 8]]

    def export_of(folder):
        return {file.name: file.read_bytes() for file in Path(folder, "hf").iterdir()}

    assert export_of(path) == export_of(clean["path"])
    tiny.write_tokenizer(tokenizer)
    os.truncate(path / "hf/model.safetensors", 1000)
    outcome = experiment()
    assert "model.safetensors is damaged: it has 1,000 bytes" in outcome.err
    assert export_of(path) == export_of(clean["path"]) and outcome.run["damage"] == []
