"""Tokens in shards: however they were made and wherever they lie, training sees the same rows."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from pinfold import InputError, PinfoldError
from pinfold.data.batching.rows import (
    Order,
    count_targets,
    read_addresses,
    read_rows,
    reading_ahead,
    row_at,
)
from pinfold.data.chat import chat_rows
from pinfold.data.shards import blocks
from pinfold.data.sources import parts
from pinfold.data.tokens import corpus as tokens
from pinfold.data.tokens import question_shards, token_shards
from pinfold.data.tokens.corpus import TokenCache
from pinfold.data.tokens.placed_tokens import PlacingEncoder
from pinfold.store.location import Location
from support import chat
from support.tiny import prepared, sentences, write_jsonl, write_tokenizer

pytestmark = pytest.mark.usefixtures("empty_cache")
TEXTS = sentences(400, seed=5)


@pytest.fixture
def run(run, tmp_path):
    (tmp_path / "corpus").mkdir()
    for number in range(40):
        write_jsonl(tmp_path / f"corpus/{number:02}.jsonl", TEXTS[10 * number : 10 * number + 10])
    return run.override({"data.train": str(tmp_path / "corpus"), "data.validation": None})


@pytest.fixture
def in_a_pool(monkeypatch):
    monkeypatch.setattr(tokens, "IN_PROCESS_BYTES", -1)
    monkeypatch.setattr(token_shards, "LEAST_BYTES", 1500)


def rows_of(run, cache=None):
    packing = prepared(run, cache).texts["train"]
    rows = read_rows(packing, range(packing.rows), 0)
    return [(row.tokens.tolist(), row.segments.tolist()) for row in rows]


def parts_made(cache):
    files = cache.glob("tokens/*/*/parts")
    tables = (blocks.ArrayFile(Location.parse(file), "<u1").read_bytes(0) for file in files)
    return sorted(len(json.loads(table)) for table in tables)


@pytest.mark.parametrize("packing", ["best_fit", "chunks"])
def test_rows_do_not_depend_on_files_parts_or_workers(run, tmp_path, monkeypatch, request, packing):
    run = run.override({"data.packing": packing})
    one_file = run.override({"data.train": write_jsonl(tmp_path / "all.jsonl", TEXTS)})
    expected = rows_of(one_file)
    request.getfixturevalue("in_a_pool")
    monkeypatch.setattr(parts, "PART_BYTES", 2000)
    for workers, source in ((1, run), (3, run), (2, one_file)):
        monkeypatch.setenv("PINFOLD_CACHE", str(cache := tmp_path / f"cache-{workers}"))
        assert rows_of(source, TokenCache(workers=workers)) == expected
        assert len(parts_made(cache)) > 5


def test_small_files_share_a_shard_and_a_new_or_changed_one_costs_only_itself(
    run, tmp_path, empty_cache
):
    rows_of(run)
    assert parts_made(empty_cache) == [40]
    write_jsonl(tmp_path / "corpus/17-new.jsonl", ["w1 w2"])
    rows_of(run)
    write_jsonl(tmp_path / "corpus/03.jsonl", ["w3 w4"])
    (tmp_path / "corpus/00.jsonl").rename(tmp_path / "corpus/99.jsonl")
    (tmp_path / "corpus/20.jsonl").unlink()
    found = rows_of(run)
    assert parts_made(empty_cache) == [1, 1, 40]
    shutil.rmtree(empty_cache)
    assert rows_of(run) == found


def test_the_first_bad_row_is_named_and_good_shards_are_kept(run, tmp_path, empty_cache, in_a_pool):
    for number in (30, 33):
        (tmp_path / f"corpus/{number}.jsonl").write_text(f'{{"text": "w1"}}\n{{"text": {number}}}')
    with pytest.raises(InputError, match=r"30\.jsonl:2: 'text' must be text"):
        rows_of(run, TokenCache(workers=3))
    assert sum(parts_made(empty_cache)) >= 28


def test_nothing_is_kept_of_a_file_that_changes_while_it_is_read(run, tmp_path, monkeypatch):
    file, write = tmp_path / "corpus/05.jsonl", token_shards.TokenMaker.write
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"05\.jsonl changed"):
        patch.setattr(
            token_shards.TokenMaker,
            "write",
            lambda *given: write_jsonl(file, ["w1"]) and write(*given),
        )
        rows_of(run)
    assert not parts_made(tmp_path / "cache")


def test_max_tokens_takes_the_first_documents_and_leaves_later_files_unread(
    run, tmp_path, empty_cache, in_a_pool
):
    (tmp_path / "corpus/06.jsonl").write_text("not JSON")
    lengths = np.cumsum([len(text.split()) + 1 for text in TEXTS])
    for budget in (int(lengths[54]), int(lengths[54]) + 1):
        found = rows_of(run.override({"data.train.max_tokens": budget}), TokenCache(workers=2))
        assert sum(parts_made(empty_cache)) < 20
        first = TEXTS[: np.searchsorted(lengths, budget) + 1]
        expected = run.override({"data.train": write_jsonl(tmp_path / "first.jsonl", first)})
        assert found == rows_of(expected, TokenCache(workers=1))
    with pytest.raises(InputError, match=r"06\.jsonl:1"):
        rows_of(run.override({"data.train.max_tokens": int(lengths[60])}))


@pytest.mark.parametrize(("words", "dtype"), [(2**16 - 3, "<u2"), (2**16 - 2, "<u4")])
def test_a_token_takes_two_bytes_where_the_vocabulary_allows(run, tmp_path, words, dtype):
    write_tokenizer(tmp_path / "tokenizer", [f"w{number}" for number in range(words)])
    file = write_jsonl(tmp_path / "last.jsonl", [f"w0 w{words - 1}"])
    run = run.override({"data.train": file, "model.vocab_size": words + 3})
    assert prepared(run).texts["train"].corpus.dtype == dtype
    assert rows_of(run)[0][0][:3] == [3, words + 2, 1]


@pytest.mark.parametrize("rows", [1, 255, 256, 70_000])
def test_an_epochs_order_is_numpys_permutation(rows):
    expected = np.random.default_rng([7, 1]).permutation(rows)[:50].tolist()
    assert [row_at(rows, 7, rows + place) for place in range(len(expected))] == expected


def test_targets_are_counted_without_the_tokens(run):
    texts, addresses = prepared(run).texts, [("train", number) for number in range(30)]
    rows = read_addresses(texts, addresses, 0)
    assert count_targets(texts, addresses) == sum(row.targets().sum() for row in rows)


@pytest.mark.parametrize("is_small", [True, False])
def test_tokens_stream_from_a_store_checked_and_leave_nothing_here(
    run, s3, tmp_path, empty_cache, monkeypatch, is_small
):
    expected, home = rows_of(run), Location.parse(s3)
    shutil.rmtree(empty_cache)
    monkeypatch.setattr(tokens, "KEPT_BYTES", 2**20 * is_small)
    assert rows_of(run, TokenCache(home)) == expected
    assert not [file for file in empty_cache.glob("*/*/**/*") if file.is_file()]


def test_damage_in_a_store_is_an_error_and_is_mended_next_time(run, s3):
    cache = TokenCache(Location.parse(s3))
    packing = prepared(run, cache).texts["train"]
    file = packing.corpus.shelf / packing.corpus.spans[0].shard / "tokens"
    whole = file.read()
    file.write(whole[4100:8200] + whole[:4100] + whole[8200:])
    with pytest.raises(PinfoldError, match="tokens is damaged"):
        rows_of(run, cache)
    assert rows_of(run, cache) == rows_of(run)
    file.write(whole[:4100])
    assert prepared(run, cache) and file.read() == whole


def test_rows_are_fetched_before_they_are_asked_for(run, s3, monkeypatch):
    monkeypatch.setattr(tokens, "KEPT_BYTES", 0)
    texts = prepared(run, TokenCache(Location.parse(s3))).texts
    order = Order(run, {"train": texts["train"].rows})
    batches = [[order.at(4 * step + slot) for slot in range(4)] for step in range(20)]
    assert list(reading_ahead(texts, batches)) == batches
    blocks._range.cache_clear()
    first = next(reading_ahead(texts, batches))
    monkeypatch.setattr(type(texts["train"].folder), "read_range", None)
    assert len(read_addresses(texts, first, 0)) == 4


def test_a_comment_in_the_reader_tokenizes_nothing_again(tmp_path, monkeypatch):
    from pinfold.data.shards import cached

    copy = shutil.copytree(Path(cached.__file__).parents[1], tmp_path / "data")
    monkeypatch.setattr(cached, "__file__", str(copy / "shards/cached.py"))
    digests = []
    for file, line in [
        ("formats/readers", ""),
        ("formats/readers", "# Why."),
        ("chat/formatting", "X = 1"),
        ("formats/readers", "X = 1"),
    ]:
        with (copy / f"{file}.py").open("a") as module:
            print(line, file=module)
        digests.append(cached.code_digest.__wrapped__(*token_shards._DECIDING_CODE))
    assert [digest == digests[0] for digest in digests] == [True, True, True, False]


def transcripts_of(run, cache=None):
    found = prepared(run, cache).splits["train"]
    kept = getattr(found, "chats", found)
    options = (one for question in kept.read(range(kept.rows)) for one in question.options)
    read = [(one.tokens.tolist(), one.scored.tolist()) for one in options]
    return read, kept.describe(), kept.dropped_rows, kept.column("row").tolist()


@pytest.mark.parametrize("make", [chat.sft_run, chat.dpo_run])
def test_chats_and_pairs_do_not_depend_on_files_parts_or_workers(tmp_path, monkeypatch, make):
    run = make(tmp_path).override({"data.validation": None, "data.max_dropped": 0.5})
    run = run.override({"train.seq_len": 18 if run.dpo else 28})
    expected = transcripts_of(run)
    assert expected[2]["too_long"][-1] > 5
    (tmp_path / "many").mkdir()
    lines = Path(run.data.train.path).read_text().splitlines(True)
    for number, own in enumerate(itertools.batched(lines, 3)):
        (tmp_path / f"many/{number:02}.jsonl").write_text("".join(own))
    monkeypatch.setattr(question_shards, "_PART_BYTES", 500)
    for most, path in ((-1, run.data.train.path), (10**6, str(tmp_path / "many"))):
        monkeypatch.setattr(question_shards, "IN_PROCESS_BYTES", most)
        monkeypatch.setenv("PINFOLD_CACHE", str(cache := tmp_path / f"cache-{most}"))
        run = run.override({"data.train": path})
        assert transcripts_of(run, TokenCache(workers=2)) == expected
        assert len(made := parts_made(cache)) > 3
    (tmp_path / "many/03-new.jsonl").write_text(lines[0])
    assert transcripts_of(run)[1]["read"] == len(lines) + 1
    assert parts_made(cache) == sorted([*made, 1])


def test_a_bad_chat_in_a_later_part_is_named_by_its_line(tmp_path, monkeypatch):
    run = chat.sft_run(tmp_path)
    monkeypatch.setattr(question_shards, "_PART_BYTES", 500)
    with open(run.data.train.path, "a") as file:
        file.write('{"messages": [{"role": "nobody", "content": "w1"}]}')
    with pytest.raises(InputError, match=r"chats\.jsonl:31: a turn's role"):
        prepared(run)


def test_a_long_chat_is_dropped_unread_and_one_past_the_limit_is_refused(tmp_path, monkeypatch):
    rows = [*chat.chats(9, seed=0), {"prompt": "w1", "completion": "w2 " * 50_000}]
    run = chat.sft_run(tmp_path).override(
        {"data.train": chat.write_rows(tmp_path / "a.jsonl", rows)}
    )
    lengths, encode = [], PlacingEncoder.encode
    monkeypatch.setattr(
        PlacingEncoder, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text)
    )
    assert transcripts_of(run)[2] == {"too_long": [10]} and max(lengths) < 1000
    monkeypatch.setattr(chat_rows, "MAX_ROW_CHARACTERS", 100_000)
    with pytest.raises(InputError, match=r"a\.jsonl:10: a row may have at most 100,000 characters"):
        prepared(run.override({"train.seq_len": 64}))
