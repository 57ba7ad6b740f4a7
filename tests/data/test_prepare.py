import concurrent.futures
import json
import sys

import pytest
from tokenizers import Tokenizer, processors

from pinfold import InputError
from pinfold.data.batching.rows import read_rows
from pinfold.data.tokens.token_shards import TokenMaker
from support import ROOT
from support.launching import call
from support.tiny import WORDS, prepared, sentences, token_file, write_jsonl, write_tokenizer

pytestmark = pytest.mark.usefixtures("empty_cache")


def test_data_is_tokenized_once_and_again_only_when_an_input_changes(run, tmp_path, monkeypatch):
    run = run.override({"data.validation": None})
    builds = []
    write = TokenMaker.write
    monkeypatch.setattr(TokenMaker, "write", lambda *given: builds.append(1) or write(*given))
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(prepared, [run] * 3))
    (tmp_path / "train.jsonl").rename(tmp_path / "moved.jsonl")
    run = run.override({"data.train": str(tmp_path / "moved.jsonl"), "train.seq_len": 64})
    prepared(run)
    assert len(builds) == 1
    write_jsonl(tmp_path / "moved.jsonl", ["w1 w2"])
    assert read_rows(prepared(run).texts["train"], [0], 0)[0].tokens[:4].tolist() == [4, 5, 1, 0]
    write_tokenizer(tmp_path / "tokenizer", WORDS[::-1])
    assert read_rows(prepared(run).texts["train"], [0], 0)[0].tokens[:4].tolist() == [30, 29, 1, 0]


def test_a_damaged_cache_is_built_again(run):
    file = token_file(prepared(run).texts["train"])
    whole = file.read_bytes()
    file.write_bytes(whole[:-4])
    prepared(run)
    assert file.read_bytes() == whole


def test_every_row_is_accounted_for(run, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ["w1 " * 70, "", " ", "w2 <unk> w3", "w1 " * 28 + "?"])
    assert prepared(run).texts["train"].describe() == {
        "documents": 3,
        "blank_rows": 2,
        "split_documents": 1,
        "tokens": 71 + 4 + 30,
        "unknown_tokens": 1,
        "rows": 4,
        "padding": round(1 - 105 / 128, 4),
    }


def test_a_tokenizers_own_truncation_padding_and_eos_change_nothing(run, tmp_path):
    expected = prepared(run).texts["train"].describe()
    file = str(tmp_path / "tokenizer/tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=30)
    tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", None, [("<eos>", 1)])
    tokenizer.save(file)
    assert prepared(run).texts["train"].describe() == expected


@pytest.mark.parametrize(
    ("texts", "changes", "message"),
    [
        ([], {}, "data.train .* is empty"),
        (["", " "], {}, "data.train .* is empty"),
        (["w1", "call me w2"], {}, r"does not suit .* the first at .*train.jsonl:2"),
        (["w1"], {"data.train.column": "body"}, "no column 'body'.*text"),
        (["w1"], {"model.vocab_size": 16}, "has 32 tokens.*model.vocab_size=32"),
        (["w1"], {"model.vocab_size": 5000}, "has 32 tokens"),
        (["w1 w2"], {"data.train.tokens": 3}, "has 2 tokens, not the 3"),
        (["w1", "w1 " * 40], {"data.long_documents": "refuse"}, "train.jsonl:2: .* 41 tokens"),
    ],
)
def test_data_that_does_not_suit_the_run_is_refused(run, tmp_path, texts, changes, message):
    write_jsonl(tmp_path / "train.jsonl", texts)
    with pytest.raises(InputError, match=message):
        prepared(run.override(changes))


def test_validation_documents_in_training_are_found_in_both_files(run, tmp_path):
    (tmp_path / "more").mkdir()
    write_jsonl(tmp_path / "more/a.jsonl", ["w1 w1"])
    write_jsonl(tmp_path / "more/b.jsonl", ["w2 w2", "w3 w3", "w4  w4 "])
    write_jsonl(tmp_path / "validation.jsonl", ["w5", "w4 w4", "w1 w1"])
    run = run.override({"data.train": str(tmp_path / "more")})
    with pytest.raises(InputError, match=r"2 of 3 .*validation.jsonl:2 is .*b.jsonl:3\."):
        prepared(run)
    assert prepared(run.override({"data.allow_overlap": True})).texts["validation"].rows == 1


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer_config.json", "{}", "no end-of-document token"),
        ("tokenizer_config.json", "{", "Cannot read .*tokenizer_config.json"),
        ("tokenizer.json", "{}", "Cannot read .*tokenizer.json"),
    ],
)
def test_a_broken_tokenizer_is_named(run, tmp_path, file, content, message):
    (tmp_path / "tokenizer" / file).write_text(content)
    with pytest.raises(InputError, match=message):
        prepared(run)


PEAK = """
import json, resource, sys
from pinfold import Run
from support.tiny import prepared
tokens = prepared(Run.from_dict(json.loads(sys.argv[1]))).texts["train"].corpus.tokens
import pathlib, re
status = pathlib.Path("/proc/self/status")
# On Linux, ru_maxrss starts from the parent's.
peak = re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1] if status.exists() else None
print(tokens, peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.system
def test_memory_stays_flat_at_ten_times_the_corpus(run, tmp_path, suffix):
    import pyarrow as pa
    import pyarrow.parquet as pq

    measured = []
    for copies in (1, 10):
        texts = sentences(5000, seed=2, shortest=150, longest=250) * copies
        file = tmp_path / f"{copies}.{suffix}"
        if suffix == "jsonl":
            write_jsonl(file, texts)
        else:
            pq.write_table(pa.table({"text": texts}), file, use_dictionary=False, compression=None)
        spec = run.override({"data.train": str(file), "train.seq_len": 512}).to_dict()
        done = call([sys.executable, "-c", PEAK, json.dumps(spec)], ROOT / "tests").expect(0)
        measured.append([int(word) for word in done.out.split()])
    (few, small_peak), (many, large_peak) = measured
    print(f"{few:,} tokens: {small_peak}; {many:,} tokens: {large_peak}")
    assert many == 10 * few
    assert large_peak <= 1.3 * small_peak


def test_chunks_fill_every_row_but_the_last(run):
    packing = prepared(run.override({"data.packing": "chunks"})).texts["train"]
    rows = read_rows(packing, range(packing.rows), 0)
    stream = [token for row in rows for token in row.tokens[row.segments == 0].tolist()]
    assert len(stream) == packing.corpus.tokens and stream.count(1) == packing.corpus.documents
    assert all(row.targets()[:-1].all() for row in rows[:-1])


def test_a_named_text_must_be_apart_from_every_source_of_the_mixture(run, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", sentences(5, seed=7, shortest=15))
    with pytest.raises(InputError, match=r"5 of 5 texts\.mine documents are also"):
        prepared(run.override({"data.mixture.more": other, "data.texts.mine": other}))
