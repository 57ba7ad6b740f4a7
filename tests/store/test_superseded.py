"""Which artifacts `pinfold gc` frees."""

import json
from pathlib import Path

from pinfold.store.attempts import RecordWriter, new_record
from pinfold.store.claims import Claim
from pinfold.store.garbage import mark_published
from pinfold.store.runs import NodeFolder
from support.pipeline import nodes, pipeline, rewrite
from support.repos import pinfold

STAGES = """
    loud = made("loud", "upper", {"text": "words.txt"}, times=times)
    online = loud.replace(name="online", network=True)
    return [made("counted", "count", {"text": loud / "text.txt"}), online]
"""


def launched_on(day, experiment, times):
    """Launch, and date the new records as if they were old."""
    made = nodes(experiment("--times", times))
    for node in made.values():
        folder = NodeFolder.open(node["path"].removesuffix("/out"))
        record = folder.record()
        record["attempts"][-1]["ended"] = f"2020-01-{day:02}T00:00:00+00:00"
        folder.write_record(record)
    return {name: node["path"] for name, node in made.items()}


def freed(experiment, *options):
    store, cache = experiment.folder / "runs", {"PINFOLD_CACHE": str(experiment.folder / "cache")}
    items = pinfold(experiment.folder, "gc", "--store", store, *options, env=cache).json["items"]
    return {item["path"] for item in items if item["kind"] == "artifact"}


def test_a_replaced_artifact_goes_unless_it_is_current_published_or_not_repeatable(tmp_path):
    experiment = pipeline(tmp_path / "exp", STAGES)
    first, second, third = (launched_on(times, experiment, times) for times in (1, 2, 3))
    oldest = {first["loud"], first["counted"]}
    assert freed(experiment) == oldest | {second["loud"], second["counted"]}
    assert freed(experiment, "--days", 36500) == set()

    experiment("--times", 2)  # An undo: the older node is the one in use.
    assert freed(experiment) == oldest
    # What a published node has read stays too.
    mark_published(reader := NodeFolder.open(first["counted"].removesuffix("/out")), "exp/count")
    assert freed(experiment) == set()
    reader.published_marks.remove()

    assert freed(experiment, "--delete") == oldest and not Path(first["loud"]).exists()
    assert json.loads(Path(first["loud"]).with_name("record.json").read_text())["final"]
    assert pinfold(experiment.folder, "verify", "runs").json["faults"] == []
    again = experiment("--times", 1)
    assert nodes(again)["loud"]["path"] == first["loud"] and "damaged" not in again.err
    assert Path(first["loud"], "text.txt").exists() and Path(third["loud"]).exists()


def test_the_artifacts_that_a_run_has_read_or_that_come_from_it_stay(tmp_path):
    body = """
        corpus = made("corpus", "split", {"raw": "train.jsonl"}, share=times / 10)
        run = tiny.override({"data.train": corpus / "train.jsonl", "train.steps": 1})
        text = made("text", "upper", {"text": run / "config.json"})
        return [text, made("loud", "upper", {"text": "words.txt"}, times=times)]
    """
    rewrite(experiment := pipeline(tmp_path / "exp"), body)
    first, _ = launched_on(1, experiment, 1), launched_on(2, experiment, 2)
    assert freed(experiment) == {first["loud"]}


def test_attempts_that_end_within_a_second_keep_their_order(tmp_path):
    folder = NodeFolder.open(str(tmp_path / "node"))
    writer = RecordWriter(folder, claim := Claim.acquire(folder.claims), new_record({}))
    for _ in range(20):
        writer.begin_attempt({})
        writer.end_attempt("stopped")
    claim.release()
    ended = [attempt["ended"] for attempt in writer.record["attempts"]]
    assert len(ended) == 20 and ended == sorted(set(ended))
