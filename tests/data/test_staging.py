import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pinfold as pf
from pinfold.data.sources.files import DataFile, content_digest
from pinfold.store.location import Location
from support.relay import Relay
from support.repos import pinfold

MIB = 2**20


@pytest.fixture
def corpus(tmp_path):
    folder = tmp_path / "a [corpus]"
    for name in ("train/b é.jsonl", "train/a.jsonl", "validation/a.jsonl"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}) + "\n")
    (folder / "README.md").write_text("Not data.")
    return folder


@pytest.fixture
def relay(minio, monkeypatch):
    made = Relay(minio.port)
    made.env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{made.port}"}
    yield made
    made.close()


def digest(path):
    return content_digest(pf.Source(path=str(path), all_files=True))


def test_there_and_back_keeps_the_identity_and_reads_nothing_for_it(
    corpus, s3, tmp_path, monkeypatch
):
    there = pinfold(tmp_path, "stage", corpus, s3).json
    back = pinfold(tmp_path, "stage", s3, "back").json
    assert (there["files"], there["copied_files"]) == (3, 3)
    expected, of_train = digest(corpus), digest(corpus / "train")
    assert there["sha256"] == back["sha256"] == expected
    monkeypatch.setattr(DataFile, "sha256", lambda file: pytest.fail(f"{file} was read"))
    assert [digest(s3), digest(tmp_path / "back")] == [expected] * 2
    assert digest(f"{s3}/train") == digest(f"{s3}/train/*.jsonl") == of_train


def test_only_what_has_changed_is_copied(corpus, s3, relay):
    def copied():
        return pinfold(corpus, "stage", corpus, s3, env=relay.env).json["copied_files"]

    copied()
    relay.requests.clear()
    os.utime(corpus / "train/a.jsonl", (0, 0))
    assert copied() == 0
    assert [
        path for verb, _, path in relay.requests if verb == "PUT" and ".probe" not in path
    ] == []
    (corpus / "train/a.jsonl").write_text('{"text": "edited"}\n')
    assert copied() == 1
    (Location.parse(s3) / "validation/a.jsonl").write(b'{"text": "tampered"}\n')
    assert digest(s3) != digest(corpus), "the manifest must not vouch for a replaced file"
    assert copied() == 1 and digest(s3) == digest(corpus)


def test_a_killed_upload_goes_on_from_its_last_part(tmp_path, s3, relay):
    (tmp_path / "big.txt").write_bytes(random.Random(0).randbytes(50 * MIB))
    command = [Path(sys.executable).with_name("pinfold"), "stage", "big.txt", s3, "--workers=1"]
    process = subprocess.Popen(command, cwd=tmp_path, env=os.environ | relay.env)
    relay.before = lambda _, path: "partNumber=3" in path and process.send_signal(signal.SIGKILL)
    assert process.wait(120) == -signal.SIGKILL
    with pytest.raises(pf.InputError, match="partly staged"):
        digest(s3)
    relay.before = lambda *_: None
    relay.requests.clear()
    outcome = pinfold(tmp_path, "stage", "big.txt", s3, env=relay.env)
    parts = [
        path.split("partNumber=")[1][0] for _, _, path in relay.requests if "partNumber=" in path
    ]
    assert sorted(parts) == ["3", "4"] and "50 of 50 MiB" in outcome.err
    assert (Location.parse(s3) / "big.txt").read() == (tmp_path / "big.txt").read_bytes()


def test_a_corpus_that_is_half_staged_is_refused(corpus, tmp_path):
    pinfold(tmp_path, "stage", corpus, "copy")
    manifest = tmp_path / "copy/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"complete": False}))
    with pytest.raises(pf.InputError, match="partly staged"):
        digest(tmp_path / "copy/train")
    assert pinfold(tmp_path, "stage", corpus, "copy").json["copied_files"] == 0
    assert digest(tmp_path / "copy") == digest(corpus)
    (tmp_path / "copy/train/a.jsonl").unlink()
    with pytest.raises(pf.InputError, match="has gone"):
        digest(tmp_path / "copy/train")
    assert digest(tmp_path / "copy/validation") == digest(corpus / "validation")
    (corpus / "train/a.jsonl").unlink()
    pinfold(tmp_path, "stage", corpus, "copy")
    assert digest(tmp_path / "copy") == digest(corpus)


@pytest.mark.parametrize("spelling", ["{}/x[1]", "{}//x/"])
def test_any_spelling_of_a_prefix_is_one_place(corpus, s3, spelling):
    first, second = (spelling.format(f"{s3}/{name}") for name in "ab")
    (Location.parse(first) / "train/a.jsonl").write(b"Someone's own.")
    assert "not staged" in pinfold(corpus, "stage", corpus, first, code=2).err
    copies = [pinfold(corpus, "stage", corpus, second).json["copied_files"] for _ in range(2)]
    assert copies == [3, 0] and digest(second) == digest(corpus)
    bare = {"AWS_ENDPOINT_URL": "127.0.0.1:1"}
    assert "http://" in pinfold(corpus, "stage", corpus, second, env=bare, code=2).err


def test_nothing_of_anyone_elses_is_overwritten(corpus, tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/manifest.json").write_text("{}")
    assert "not staged" in pinfold(tmp_path, "stage", corpus, "taken", code=2).err
    assert "is inside" in pinfold(tmp_path, "stage", corpus, corpus / "copy", code=2).err
    assert "no data at" in pinfold(tmp_path, "stage", "missing", "copy", code=2).err
    pinfold(tmp_path, "stage", corpus, "copy")
    (corpus / "train/a.jsonl").unlink()
    assert "different corpora" in pinfold(tmp_path, "stage", corpus, "copy", code=2).err
    assert (tmp_path / "taken/manifest.json").read_text() == "{}"
