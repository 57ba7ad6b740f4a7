"""What is read back is held against the hash that was taken when it was written."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from pinfold import PinfoldError
from pinfold.data.batching.rows import read_rows
from pinfold.data.sources import hub
from pinfold.data.tokens.corpus import TokenCache
from pinfold.store.damage import record_faults
from pinfold.store.documents import UnreadableError
from pinfold.store.location import Location
from pinfold.store.metrics import MetricsWriter
from pinfold.store.runs import NodeFolder
from support import flip, releases
from support.repos import pinfold
from support.tiny import prepared, token_file


def all_rows(run, cache=None):
    packing = prepared(run, cache).texts["train"]
    return [row.tokens.tolist() for row in read_rows(packing, range(packing.rows), 0)]


def test_any_damaged_file_of_the_cache_is_built_again(run, empty_cache):
    clean = all_rows(run)
    files = sorted(file for file in empty_cache.glob("*/*/**/*") if file.is_file())
    assert {file.name for file in files} >= {"tokens", "index", "pieces", "summary.json"}
    for file in files:
        before = file.read_bytes()
        flip(file)
        assert all_rows(run) == clean and file.read_bytes() == before, file


def test_damage_while_it_is_read_is_an_error_and_is_mended_next_time(run, empty_cache):
    clean, packing = all_rows(run), prepared(run).texts["train"]
    flip(file := token_file(packing))
    with pytest.raises(PinfoldError, match=r"tokens is damaged .* launch again"):
        read_rows(packing, range(packing.rows), 0)
    assert not file.with_name("summary.json").exists() and all_rows(run) == clean


def test_a_damaged_entry_that_workers_share_is_named_and_replaced(run, empty_cache, tmp_path):
    store = tmp_path / "store"
    (store / "objects").mkdir(parents=True)
    clean = all_rows(run, cache := TokenCache(Location.parse(store / "cache")))
    shared = min(store.glob("cache/tokens/*/*/tokens"))
    before = shared.read_bytes()
    flip(shared)
    assert [f["path"] for f in pinfold(store, "verify", store, code=1).json["faults"]] == [
        str(shared)
    ]
    shutil.rmtree(empty_cache)
    assert all_rows(run, cache) == clean and shared.read_bytes() == before


def test_a_download_is_held_against_the_hubs_hash(tmp_path, empty_cache):
    blob = tmp_path / "ce013625030ba8dba906f756967f9e9ca394464a"  # As `git hash-object` names it.
    blob.write_text("hello\n")
    hub._check_download(blob)
    flip(blob)
    with pytest.raises(PinfoldError, match="does not have the hub's hash"):
        hub._check_download(blob)


@pytest.fixture
def curve(tmp_path):
    """The file's lines, and a way to resume from step 5 with others."""
    file = Location.parse(tmp_path / "metrics.jsonl")
    writer = MetricsWriter(file, 0)
    for step in range(1, 6):
        writer.append({"step": step, "tokens": 7 * step, "loss": 2.5})
    mark = json.loads(json.dumps(writer.mark))

    def resume(lines):
        file.write(b"".join(lines))
        return MetricsWriter(file, 5, mark)

    return file.read().splitlines(keepends=True), resume


@pytest.mark.parametrize(
    ("kept", "gaps"),
    [((0, 1, 2, 3, 4), []), ((0, 1), [[3, 5]]), ((), [[1, 5]]), ((1, 4), [[1, 1], [3, 4]])],
)
def test_lost_steps_are_named_and_counts_come_from_the_checkpoint(curve, kept, gaps):
    lines, resume = curve
    writer = resume([*(lines[n] for n in kept), b'{"step": 6, "tok'])
    assert (writer.gaps, writer.final["tokens"], writer.final["step"]) == (gaps, 35, 5)


def test_a_changed_metric_is_an_error_that_loses_nothing(curve, tmp_path):
    lines, resume = curve
    lines = [lines[0].replace(b"2.5", b"2.4"), *lines[1:], b'{"step": 6}\n']
    with pytest.raises(UnreadableError, match=r"not what was written.* move it away"):
        resume(lines)
    assert (tmp_path / "metrics.jsonl").read_bytes() == b"".join(lines)


@pytest.fixture
def path(finished, tmp_path):
    shutil.copytree(finished.folder / "runs", tmp_path / "store")
    return tmp_path / "store" / finished.outcome.run["id"]


def test_verify_names_every_damaged_file_and_nothing_else(path):
    store = path.parent
    clean = pinfold(store, "verify", store).json
    assert (clean["faults"], clean["unhashed"]) == ([], [])
    state = max(path.glob("checkpoints/step-12/d/*"), key=os.path.getsize)
    objects = sorted(store.glob("objects/*"))
    flipped = [state, path / "hf/model.safetensors", path / "metrics.jsonl", objects[0]]
    for file in flipped:
        flip(file)
    removed = [objects[1], path / "hf/tokenizer.json"]
    for file in removed:
        file.unlink()
    edited = [path / "record.json", path / "checkpoints/step-9/checkpoint.json"]
    for file in edited:
        file.write_text(file.read_text().replace('"tokens": 1', '"tokens": 2'))
    for target in (store, path):
        found = pinfold(store, "verify", target, code=1).json["faults"]
        assert sorted(f["path"] for f in found) == sorted(map(str, flipped + removed + edited))
    assert "holds no run" in pinfold(store, "verify", store / "objects", code=2).err


def test_an_edited_record_stays_named_after_it_is_written_again(path):
    (file := path / "record.json").write_text(
        file.read_text().replace('"tokens": 1', '"tokens": 2')
    )
    folder = NodeFolder.open(str(path))
    folder.write_record(folder.read_record())
    assert [fault.path for fault in record_faults(folder, folder.read_record())] == [str(file)]


def test_a_flipped_bit_anywhere_in_a_checkpoint_stops_it_from_loading(path):
    shelf = NodeFolder.open(str(path)).checkpoints
    assert len(shelf.checksums(12)) > 2
    for name in shelf.checksums(12):
        flip(file := path / "checkpoints/step-12" / name)
        with pytest.raises(UnreadableError, match=f"{name}.*--from-step 9"), shelf.loading(12):
            pass
        flip(file)


def test_no_command_takes_a_damaged_export_or_curve_for_whole(path, finished):
    flip(path / "hf/model.safetensors")
    (path / "metrics.jsonl").write_bytes((path / "metrics.jsonl").read_bytes()[:900])
    run = finished("status", "--store", path.parent).run
    assert run["exports"] == {} and len(run["damage"]) == 2
    assert "metrics.jsonl is damaged" in finished("metrics", "--store", path.parent, code=1).err
    refusal = finished("plan", "--set", f"model.weights={path}/hf", code=2).err
    assert "model.safetensors is damaged" in refusal


def test_a_releases_stores_verify_and_their_cut_files_are_still_seen(tmp_path):
    lab = releases.unpack("87d10e0", "lab", tmp_path)
    found = pinfold(lab, "verify", *lab.glob("*/runs")).json
    assert found["checked"] > 20 and found["unhashed"]
    (run,) = (file.parent for file in lab.glob("finished/runs/*/record.json"))
    cut = [run / "hf/model.safetensors", run / "metrics.jsonl"]
    for file in cut:
        os.truncate(file, file.stat().st_size // 2)
    faults = pinfold(lab, "verify", run, code=1).json["faults"]
    assert sorted(fault["path"] for fault in faults) == list(map(str, cut))


def test_a_bare_id_is_looked_up_in_this_folders_runs_first(path, tmp_path):
    path.parent.rename(tmp_path / "runs")
    assert pinfold(tmp_path, "verify", path.name).json["checked"]


def test_gc_leaves_the_cache_to_a_worker_of_an_earlier_pin(path, run, empty_cache):
    (entry := empty_cache / "tokens/a").mkdir(parents=True)
    gc = ["gc", "--store", path.parent, "--days", 0, "--delete"]
    command = [sys.executable, "-c", "input()", "pinfold.train"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as worker:
        assert f"process {worker.pid} may use" in pinfold(path, *gc).err and entry.exists()
        worker.communicate(b"\n")
    pinfold(path, *gc)
    assert not entry.exists()


def test_a_store_that_was_copied_to_s3_verifies_until_a_file_is_replaced(path, s3, finished):
    remote = Location.parse(s3)
    for name in Location.parse(path.parent).paths():
        (remote / name).upload(path.parent / name)
    assert pinfold(path, "verify", s3).json["checked"] > 20
    flip(path / "hf/model.safetensors")
    (weights := remote / path.name / "hf/model.safetensors").upload(path / "hf/model.safetensors")
    assert [f["path"] for f in pinfold(path, "verify", s3, code=1).json["faults"]] == [str(weights)]
    assert finished("status", "--store", s3).run["exports"] == {}
