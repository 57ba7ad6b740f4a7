import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from pinfold import InputError
from pinfold.data.formats import json_rows
from pinfold.data.formats.records import RowRecord
from pinfold.data.sets.pair_layouts import read_pair
from pinfold.data.tokens.tokenizer import Tokenizer
from support.chat import TEMPLATE, dpo_run, pairs, write_chat_tokenizer, write_rows
from support.tiny import prepared

ROW = {"prompt": "w1 w2", "chosen": "w3", "rejected": "w4 w5"}


def turns(*texts, role="role", content="content", names=("user", "assistant")):
    return [{role: names[number % 2], content: text} for number, text in enumerate(texts)]


def sharegpt(*texts):
    return turns(*texts, role="from", content="value", names=("human", "gpt"))


@pytest.fixture
def run(tmp_path):
    return dpo_run(tmp_path).override({"data.validation": None})


def read(run, rows=None):
    """Each option as words, with the scored ones in brackets."""
    if rows is not None:
        write_rows(run.data.train.path, rows)
    found = prepared(run).questions["train"]
    word = Tokenizer.load(run.data.tokenizer).backend.id_to_token
    return [
        " ".join(f"[{word(t)}]" if s else word(t) for t, s in zip(o.tokens, o.scored, strict=True))
        for question in found.read(range(found.rows))
        for o in question.options
    ]


EXPECTED = [
    "<bos> user w1 w2 <end> assistant [w3] [<end>]",
    "<bos> user w1 w2 <end> assistant [w4] [w5] [<end>]",
]
HH = "\n\nHuman: w1 w2\n\nAssistant:"


@pytest.mark.parametrize(
    "row",
    [
        ROW,
        ROW | {"input": "w1 w2", "history": [], "messages": turns("w1 w2", "w3")},
        ROW | {"prompt": "w2", "messages": turns("w1 w2")},
        {"Question": "w1 w2", "Chosen": "w3", "REJECTED ": "w4 w5", "system": ""},
        {"instruction": "w1", "input": "w2", "chosen_response": "w3", "rejected_response": "w4 w5"},
        ROW | {"chosen": "w3 <end>", "rejected": "w4 w5<eos>\n"},
        {"chosen": turns("w1 w2", "w3"), "rejected": turns("w1 w2", "w4 w5")},
        {"prompt": "w1 w2", "chosen": turns("w1 w2", "w3"), "rejected": turns("w1 w2", "w4 w5")},
        {
            "prompt": turns("w1 w2"),
            "chosen": turns("", "w3")[1:],
            "rejected": turns("", "w4 w5")[1:],
        },
        ROW | {"prompt": turns([{"type": "text", "text": "w1 w2"}])},
        {"chosen": f"{HH} w3", "rejected": f"{HH} w4 w5"},
        {"chosen": f"{HH} w3".strip(), "rejected": f"{HH} w4 w5".strip().replace("\n", "\r\n")},
        ROW | {"prompt": HH, "chosen": " w3"},
        {"conversations": sharegpt("w1 w2"), "chosen": sharegpt("", "w3")[1], "rejected": "w4 w5"},
        {"chosen": sharegpt("w1 w2", "w3"), "rejected": sharegpt("w1 w2", "w4 w5")},
    ],
)
def test_every_layout_gives_one_bos_and_one_scored_end_of_turn(run, row):
    assert read(run, [row]) == EXPECTED


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.json", lambda rows: json.dumps(rows).encode()),
        (
            "a.json",
            lambda rows: json.dumps(rows, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        ),
        ("a.JSONL", lambda rows: "\n\n".join(map(json.dumps, rows)).encode("utf-16")),
        ("a.jsonl.gz", lambda rows: gzip.compress("\n".join(map(json.dumps, rows)).encode())),
        ("a.parquet", None),
    ],
)
def test_every_format_reads_alike(run, tmp_path, monkeypatch, empty_cache, name, encode):
    monkeypatch.setattr(json_rows, "_CHUNK_CHARACTERS", 7)
    rows = pairs(24, seed=0)
    if encode:
        (tmp_path / name).write_bytes(encode(rows))
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / name)
    assert read(run.override({"data.train": str(tmp_path / name)})) == read(run)


def test_only_the_turns_after_the_transcripts_part_are_scored(run):
    row = {
        "chosen": turns("w1", "w2", "w3", "w4", "w5", "w6"),
        "rejected": turns("w1", "w2", "w3", "w7"),
    }
    shared = "<bos> user w1 <end> assistant w2 <end> user w3 <end> assistant"
    assert read(run, [row]) == [
        f"{shared} [w4] [<end>] user w5 <end> assistant [w6] [<end>]",
        f"{shared} [w7] [<end>]",
    ]


@pytest.mark.parametrize(
    ("chosen", "rejected"),
    [(" w3\n\nAssistant: w9", " w4\n\nHuman: w5\n\nAssistant: w6"), (" w3", " w3 w4"), ("", " w3")],
)
def test_an_hh_prompt_and_reply_rebuild_each_side(chosen, rejected):
    opening = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nHuman: d\n\nAssistant:"
    pair = read_pair(
        RowRecord.of({"chosen": opening + chosen, "rejected": opening + rejected}, "here")
    )
    assert pair.prompt == turns("a", "b", "c\n\nd")
    assert [pair.chosen[0]["content"], pair.rejected[0]["content"]] == [
        chosen.strip(),
        rejected.strip(),
    ]


MARKED = "{% generation %}{{ turn.content }}{% endgeneration %}"


@pytest.mark.parametrize(
    ("template", "config", "expected"),
    [
        (TEMPLATE.replace("{{ turn.content }}", MARKED), {}, EXPECTED[0]),
        (TEMPLATE, {"bos_token": None}, EXPECTED[0].removeprefix("<bos> ")),
        (TEMPLATE.replace("<end>", "w0"), {}, "<bos> user w1 w2 w0 assistant [w3] [<eos>]"),
        (
            TEMPLATE.replace("{{ turn.c", "{{ 'w9 ' * loop.last }}{{ turn.c"),
            {},
            EXPECTED[0].replace("[w3]", "w9 [w3]"),
        ),
    ],
)
def test_templates_of_other_habits(run, tmp_path, template, config, expected):
    write_chat_tokenizer(tmp_path / "chat", **config)
    read(run, [ROW])  # What this caches must not serve the other template.
    assert read(run.override({"data.chat_template": template}))[0] == expected


def test_kept_and_dropped_add_up_to_the_file(run):
    long = ROW | {"rejected": "w1 " * 40}
    rows = [
        ROW,
        ROW | {"chosen": " \n"},
        ROW | {"rejected": None},
        ROW | {"chosen": "w4  w5"},
        long,
        long,
    ]
    rows += [{"chosen": [], "rejected": turns("w1", "w2")}, *pairs(9, seed=2)]
    write_rows(run.data.train.path, rows)
    counts = prepared(run.override({"dpo.holdout": 0.25})).questions["train"].counts
    assert counts == {
        "read": 16,
        "kept": 8,
        "blank": 3,
        "identical": 1,
        "too_long": 2,
        "held_out": 2,
    }
    with pytest.raises(InputError, match=r"pairs.jsonl:5: a transcript has 47 tokens"):
        prepared(run.override({"dpo.long_pairs": "refuse"}))


@pytest.mark.parametrize(("count", "share", "held"), [(2, 0.1, 1), (24, 0.99, 23), (20, 0.35, 7)])
def test_a_hold_out_is_the_last_rows(run, count, share, held):
    write_rows(run.data.train.path, pairs(count, seed=0))
    data = prepared(run.override({"dpo.holdout": share, "data.allow_overlap": True})).questions
    assert np.concatenate([data[s].numbers for s in data]).tolist() == list(range(count))
    assert data["validation"].rows == held


def test_a_hold_out_has_no_prompt_that_is_trained_on(run):
    rows = [ROW, ROW | {"prompt": "w2"}, ROW | {"chosen": "w7"}, ROW | {"prompt": "w3"}]
    write_rows(run.data.train.path, rows)
    held = prepared(run.override({"dpo.holdout": 0.5})).questions["validation"]
    assert (held.numbers.tolist(), held.counts["prompt_trained_on"]) == ([3], 1)


def test_validation_keeps_a_pair_for_each_prompt_and_none_from_training(run, tmp_path):
    rows = [ROW, ROW | {"chosen": "w7"}, ROW | {"prompt": "w2"}]
    run = run.override({"data.validation": write_rows(tmp_path / "v.jsonl", rows)})
    assert prepared(run).questions["validation"].rows == 3
    first = prepared(run.override({"dpo.one_per_prompt": True})).questions["validation"]
    assert first.numbers.tolist() == [0, 2]
    write_rows(run.data.train.path, rows[1:2])
    with pytest.raises(InputError, match=r"1 of 3 validation pairs .* first pair 2 of"):
        prepared(run)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no pair to use: 0 read"),
        (json.dumps(ROW) + '\n\n{"text": "a"}', r":3: .* needs the fields 'chosen' .* has: text"),
        (json.dumps(ROW) + '\n{"prompt": "a', ":2: this is not a whole JSON row"),
        ('{\n"a": 1,\n"b": 2\n"c": 3, "and": "so on"}', r":1: .*delimiter on line 4"),
        (json.dumps([ROW])[:-1], "not a whole JSON row"),
        ('{"chosen": "a", "rejected": "b"}', "have no prompt"),
        (json.dumps(ROW | {"chosen": 3}), "expected an object"),
        (json.dumps(ROW | {"CHOSEN": "a"}), "differ only in letter case"),
        (json.dumps(ROW | {"prompt": [{"role": "cat", "content": "a"}]}), "role cannot be 'cat'"),
        (json.dumps(ROW | {"chosen": "\ud800"}), "not UTF-8"),
        ('{"a":' * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_named(run, tmp_path, text, message):
    (tmp_path / "pairs.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        prepared(run)


def test_alpacas_history_comes_before_the_prompt(run):
    earlier = "<bos> system w7 <end> user w8 <end> assistant w9 <end>"
    found = read(run, [ROW | {"system": "w7", "history": [["w8", "w9"]]}])
    assert found[0] == EXPECTED[0].replace("<bos>", earlier)
