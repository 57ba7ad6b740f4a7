"""`pf.Map`, and the other nodes on a source's rows, on this machine."""

import json
import shutil
from pathlib import Path

import pytest

from support import flip
from support.launching import call, finish, record
from support.maps import KEPT, TRAINED, held_process, mapping, write_file
from support.pipeline import nodes, states
from support.repos import pinfold


def files_in(node):
    folder = Path(node["path"])
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def rows_in(content):
    return [json.loads(line) for line in content.splitlines()]


def test_each_file_is_one_call_and_a_new_changed_or_renamed_one_costs_only_itself(tmp_path):
    experiment, calls = mapping(tmp_path / "exp", files=120), tmp_path / "calls"
    raw = experiment.folder / "raw"

    def launch():
        calls.write_text("")
        return nodes(experiment("--hold", calls))["kept"], sorted(calls.read_text().split())

    first, called = launch()
    rows = {file.name: rows_in(file.read_bytes()) for file in raw.iterdir()}
    kept = {name: [r for r in rows[name] if len(r["text"].split()) >= 8] for name in rows}
    assert {name: rows_in(content) for name, content in files_in(first).items()} == kept
    assert first["final"] == {"rows_read": 720, "rows": sum(map(len, kept.values()))}
    assert len(called) == 120 > 2 * len(list(experiment.folder.glob("runs/cache/maps/*/*")))
    stored = record(Path(first["path"]).parent)
    assert not stored["files"] and len(stored["closure"]["source"]) == 1

    write_file(experiment.folder, 200)
    (raw / "007.jsonl").write_text('{"id": "changed", "text": "w1"}')
    (raw / "008.jsonl").rename(raw / "300.jsonl")
    second, called = launch()
    assert called == ["200-0", "changed"]
    assert files_in(second)["300.jsonl"] == files_in(first)["008.jsonl"]

    before = files_in(second)
    flip(Path(second["path"], "300.jsonl"))
    assert len(pinfold(tmp_path, "verify", experiment.folder / "runs", code=1).json["faults"]) == 1
    again, called = launch()
    assert (files_in(again), called) == (before, [])


def test_the_output_does_not_depend_on_the_workers_even_with_random_draws(tmp_path):
    body = """
        inputs = {"words": "words.txt"}
        return pf.Map(name="many", function="rows:drawn", source="raw/*.jsonl", inputs=inputs)
    """
    experiment = mapping(tmp_path / "exp", body)
    one, three = (
        nodes(experiment("--map-workers", n, "--store", tmp_path / str(n)))["many"] for n in (1, 3)
    )
    assert (one["id"], files_in(one)) == (three["id"], files_in(three))
    assert one["final"] == {"rows_read": 48, "rows": 144}
    firsts = [rows_in(content)[0] for content in files_in(one).values()]
    assert {row["number"] for row in firsts} == {0} and len({row["draw"] for row in firsts}) == 8


@pytest.mark.parametrize("victim", ["process", "launcher"])
def test_a_kill_loses_only_the_shard_in_progress(tmp_path, victim):
    experiment, calls = mapping(tmp_path / "exp"), tmp_path / "calls"
    (tmp_path / "gate").touch()
    launcher = experiment.start("--hold", calls, "--map-workers", 1)
    process = held_process(tmp_path)
    (process if victim == "process" else launcher).kill()
    if victim == "launcher":
        launcher.communicate()
        process.wait(30)
        launcher = experiment.start("--hold", calls)
    (tmp_path / "gate").unlink()
    assert states(finish(launcher)) == {"kept": "done"}
    assert sorted(calls.read_text().split()) == [f"{n}-0" for n in (0, 1, 2, 3, 4, 5, 5, 6, 7)]


def test_stop_ends_a_map_that_has_shown_its_progress(tmp_path):
    experiment, calls = mapping(tmp_path / "exp"), tmp_path / "calls"
    (tmp_path / "gate").touch()
    launcher = experiment.start("prepare", "--hold", calls, "--map-workers", 1)
    process = held_process(tmp_path)
    assert next(line for line in launcher.stderr if "5/8 shards" in line).endswith(" left\n")
    assert states(experiment("stop", "--hold", calls)) == {"kept": "stopped"}
    finish(launcher, code=1)
    process.wait(30)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", r"raw/003.jsonl:3: rows.py, line 35: KeyError: 'body'"),
        ("text", "raw/003.jsonl:3: a row must be a dict"),
        ("set", "raw/003.jsonl:3: a row cannot be written as JSON"),
        ("swallows", "raw/007.jsonl:2: this is not a whole JSON row"),
    ],
)
def test_a_fault_names_the_row(tmp_path, how, message):
    body = (
        f'return pf.Map(name="m", function="rows:broken", source="raw", options={{"how": "{how}"}})'
    )
    experiment = mapping(tmp_path / "exp", body)
    (experiment.folder / "raw/007.jsonl").write_text('{"id": "", "text": ""}\n{"id": ]\n{}')
    assert message in nodes(experiment(code=1))["m"]["message"]
    if how == "raises":
        assert 'row["body"]' in experiment("logs").json["artifacts"][0]["log"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('source="raw", options={"lest": 1}', "no parameter 'lest'"),
        ('source="gone", options={"least": 1}', "The source of m: There is no data at"),
        ('source=pf.Source(path="raw", tokens=5), options={"least": 1}', "only for a run's data"),
    ],
)
def test_plan_names_what_is_wrong(tmp_path, settings, message):
    body = f'return pf.Map(name="m", function="rows:long_enough", {settings})'
    assert message in mapping(tmp_path / "exp", body)("plan", code=2).err


def test_from_files_through_a_tokenizer_to_a_sweep_and_what_its_model_sees(tmp_path):
    body = (
        KEPT
        + """
    bpe = pf.TrainTokenizer(name="bpe", source=kept, vocab_size=300)
    changes = {"data.train": kept, "data.tokenizer": bpe, "model.vocab_size": 300}
    changes["train.seq_len"] = 64
    return pf.sweep(tiny.override(changes), {"optimizer.lr": [1e-2, 2e-2]})
    """
    )
    experiment = mapping(tmp_path / "exp", body)
    assert "Run `prepare` first" in experiment("inspect", code=2).err
    assert [one["state"] for one in experiment("prepare").runs] == ["planned"] * 2
    splits = experiment("inspect", "--rows", 1).runs[0]["splits"]
    (row,) = splits["train"]["rows"]
    first = row["sequences"][0]["spans"]
    text = "".join(span["text"] for span in first)
    assert [(len(first[0]["ids"]), first[0]["scored"]), first[1]["scored"]] == [(1, False), True]
    source = "".join(file.read_text() for file in experiment.folder.glob("raw/*"))
    assert f'"{text.removesuffix("<eos>")}"' in source and text.endswith("<eos>")
    assert splits["train"]["lengths"]["longest"] == 2 * 20 + 1
    shown = experiment.text("inspect").out
    assert f"{first[0]['text']}\u27e6{first[1]['text']}\u27e7" in shown and shown.count("==>") == 1

    plain = call(experiment.command("inspect"), experiment.folder, {"PYTHONIOENCODING": "ascii"})
    assert plain.expect(0).out == shown.encode("ascii", "backslashreplace").decode()

    found = nodes(experiment())
    assert {one["state"] for one in found.values()} == {"done"}
    (experiment.folder / "raw/009.jsonl").write_text('{"id": "", "text": "w1"}')
    again = nodes(experiment())
    assert again["kept"]["id"] != found["kept"]["id"]
    assert files_in(again["bpe"]) == files_in(found["bpe"])


def test_an_experiment_keeps_an_option_that_the_harness_got_later(tmp_path):
    experiment = mapping(tmp_path / "exp")
    launch = experiment.folder / "launch.py"
    launch.write_text(
        launch.read_text()
        .replace("times: int = 1", "rows: int = 1")
        .replace('"least": 8', '"least": rows')
    )
    assert nodes(experiment("plan", "--rows", 5))["kept"]["spec"]["options"] == {"least": 5}


def test_a_remote_store_gets_the_shards_and_the_tokens(tmp_path, s3, empty_cache):
    experiment = mapping(tmp_path / "exp", TRAINED)
    local = nodes(experiment())
    shutil.rmtree(empty_cache)
    found = nodes(experiment("--store", s3))
    for key in ("id", "final"):
        assert found["kept"][key] == local["kept"][key]
    assert found["tiny-lr2e-2"]["weights_sha256"] == local["tiny-lr2e-2"]["weights_sha256"]
    assert pinfold(tmp_path, "verify", s3).json["checked"] > 30
