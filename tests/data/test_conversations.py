"""Chats in their published layouts: what is scored, what is dropped, and how they are packed."""

import numpy as np
import pytest

import pinfold as pf
from pinfold.data.batching.rows import read_rows
from pinfold.data.tokens.tokenizer import Tokenizer
from support import tiny
from support.chat import TEMPLATE, chats, sft_run, write_rows
from support.launching import Experiment, record

TWO_ROUNDS = (
    "<bos> system w0 <end> user w1 <end> assistant [w2 <end>] user w3 <end> assistant [w4 w5 <end>]"
)
LAST_ONLY = TWO_ROUNDS.replace("[w2 <end>]", "w2 <end>")
ONE_ROUND = "<bos> user w1 w2 <end> assistant [w3 <end>]"
WITH_TOOLS = TEMPLATE.replace(
    "{{ turn.content }}",
    "{{ turn.reasoning_content }} {{ turn.content }} "
    "{% for call in turn.tool_calls or [] %}{{ call.function.name }} {% endfor %}",
).replace("{{ turn.role }}", "{{ 'user' if turn.role == 'tool' else turn.role }}")


def turns(*texts, role="role", content="content", names=("system", "user", "assistant")):
    speakers = [names[0], *names[1:] * len(texts)]
    return [{role: name, content: text} for name, text in zip(speakers, texts, strict=False)]


MESSAGES = turns("w0", "w1", "w2", "w3", "w4 w5")
SHAREGPT = turns(
    "w0", "w1", "w2", "w3", "w4 w5", role="from", content="value", names=("system", "human", "gpt")
)


def prepared(folder, rows, changes=()):
    run = sft_run(folder).override(
        {"data.train": write_rows(folder / "mine.jsonl", rows), "data.validation": None}
    )
    run = run.override(dict(changes))
    return run, tiny.prepared(run)


def marked(folder, row, changes=()):
    run, data = prepared(folder, [row], changes)
    (one,), tokenizer = data.chats["train"].in_row(0), Tokenizer.of(run.data).backend
    words = (
        f"[{w}]" if s else w
        for w, s in zip(map(tokenizer.id_to_token, one.tokens), one.scored, strict=True)
    )
    return " ".join(words).replace("] [", " ")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": MESSAGES, "id": 7, "prompt": "w1"}, TWO_ROUNDS),
        ({"Messages": MESSAGES[1:], "System": "w0"}, TWO_ROUNDS),
        ({"conversations": SHAREGPT}, TWO_ROUNDS),
        ({"messages": [*MESSAGES, {"role": "user", "content": "w9"}]}, TWO_ROUNDS),
        (
            {"system": "w0", "history": [["w1", "w2"]], "instruction": "w3", "output": "w4 w5"},
            TWO_ROUNDS,
        ),
        ({"prompt": MESSAGES[:4], "completion": MESSAGES[4:]}, LAST_ONLY),
        ({"messages": MESSAGES[:4], "response": "w4 w5"}, LAST_ONLY),
        ({"messages": [*MESSAGES[:2], MESSAGES[2] | {"weight": 0}, *MESSAGES[3:]]}, LAST_ONLY),
        ({"instruction": "w1", "input": "w2", "output": "w3"}, ONE_ROUND),
        (
            {
                "instruction": "w1",
                "input": "w2",
                "output": "w3",
                "text": "Below is a task. w1 w2 w3",
            },
            ONE_ROUND,
        ),
        ({"instruction": "w1 w2", "input": "", "output": "w3 <end>"}, ONE_ROUND),
        ({"prompt": "w1 w2", "completion": "w3"}, ONE_ROUND),
        ({"question": "w1 w2", "answer": "w3"}, ONE_ROUND),
    ],
)
def test_each_layout_scores_its_replies(tmp_path, row, expected):
    assert marked(tmp_path, row) == expected


def test_only_the_last_reply_or_all_but_a_middle_one(tmp_path):
    assert marked(tmp_path, {"messages": MESSAGES}, {"sft.replies": "last"}) == LAST_ONLY
    longer = [*MESSAGES[:4], MESSAGES[4] | {"train": False}, *MESSAGES[1:3]]
    expected = (
        TWO_ROUNDS.replace("[w4 w5 <end>]", "w4 w5 <end>") + " user w1 <end> assistant [w2 <end>]"
    )
    assert marked(tmp_path, {"messages": longer}) == expected


def test_reasoning_and_tool_calls_are_scored_and_a_tools_answer_is_not(tmp_path):
    said = [
        ("human", "w1"),
        ("function_call", '{"name": "w7"}'),
        ("observation", "w8"),
        ("gpt", "w9"),
    ]
    row = {"conversations": [{"from": who, "value": text} for who, text in said]}
    row["conversations"][-1]["reasoning"] = "w6"
    expected = "<bos> user w1 <end> assistant [w7 <end>] user w8 <end> assistant [w6 w9 <end>]"
    assert marked(tmp_path, row, {"data.chat_template": WITH_TOOLS}) == expected
    beside = {"prompt": "w1", "reasoning": "w6", "completion": "w9"}
    assert marked(tmp_path, beside, {"data.chat_template": WITH_TOOLS}).endswith("[w6 w9 <end>]")


@pytest.mark.parametrize(
    ("row", "changes", "message"),
    [
        ({"text": "w1 w2"}, {}, "a chat needs 'messages'.*this row has: text"),
        ({"messages": "w1 w2"}, {}, "'messages' is text"),
        ({"completion": "w1"}, {}, "have no prompt"),
        ({"prompt": "w1", "completion": "w2", "context": "w3 w4"}, {}, "'context' would not reach"),
        (
            {"prompt": "w1", "completion": "w2", "input": "w3", "question": "w4"},
            {},
            "'question' would",
        ),
        ({"messages": MESSAGES, "output": "It is another reply."}, {}, "'output' would not reach"),
        ({"messages": [MESSAGES[1], MESSAGES[2] | {"weight": 0.5}]}, {}, "Make it 0 or 1"),
        ({"messages": [MESSAGES[1], MESSAGES[2] | {"reasoning": "w1"}]}, {}, "sft.replies=last"),
        ({"messages": MESSAGES}, {"train.seq_len": 8}, "no chat to use.*Raise train.seq_len"),
        (
            {"messages": MESSAGES},
            {"train.seq_len": 8, "sft.long_transcripts": "refuse"},
            "has 17 tokens",
        ),
        ({"messages": MESSAGES}, {"sft.holdout": 0.5}, "too few to hold any out"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(tmp_path, row, changes, message):
    with pytest.raises(pf.InputError, match=message):
        prepared(tmp_path, [row], changes)


def test_kept_plus_dropped_is_the_file_and_rows_hold_each_kept_chat_whole(tmp_path):
    odd = [{"prompt": "w1", "completion": text} for text in (" ", "w1 " * 60, "w1 <end> w2", None)]
    _, data = prepared(
        tmp_path, [*odd, {"messages": MESSAGES[:2]}, *chats(40, 3)], {"sft.holdout": 0.1}
    )
    counts = data.describe(None)["train"]
    fates = {
        "kept": 36,
        "held_out": 4,
        "blank": 1,
        "too_long": 1,
        "with_special_tokens": 1,
        "without_a_reply": 2,
    }
    assert fates.items() <= counts.items() and sum(fates.values()) == counts["read"] == 45
    packed = data.chats["train"]
    wanted = [
        (q.options[0].tokens.tolist(), q.options[0].scored.tolist())
        for q in packed.chats.read(range(36))
    ]
    found = [
        (row.tokens[own].tolist(), np.roll(row.targets(), 1)[own].tolist())
        for row in read_rows(packed, range(packed.rows), 0)
        for own in (row.segments == n for n in range(row.segments.max() + 1))
    ]
    assert sorted(found) == sorted(wanted) and counts["rows"] < 18 and counts["padding"] < 0.15


def test_a_blank_prompt_is_counted(tmp_path):
    _, data = prepared(tmp_path, [{"instruction": "", "output": "w1"}, *chats(2, 0)])
    assert data.describe(None)["train"]["losses"] == {"a user's turn is blank": 1}


def test_a_validation_chat_that_is_trained_on_is_refused(tmp_path):
    with pytest.raises(pf.InputError, match="7 of 7 validation chats are also"):
        prepared(tmp_path, chats(7, 1), {"data.validation": tmp_path / "other_chats.jsonl"})


def test_a_launch_counts_epochs_in_rows_and_grows_the_model_for_new_tokens(tmp_path):
    changes = {
        "train.epochs": 2,
        "data.special_tokens": ["<turn>", "<end>"],
        "model.architecture": "qwen3",
    }
    changes |= {"data.chat_template": TEMPLATE.replace("<end>", "<turn>")}
    experiment = Experiment.create(tmp_path, sft_run(tmp_path).override(changes))
    assert (
        "assistant\u27e6 w" in (shown := experiment.text("inspect").out)
        and "30 of 30 chats kept" in shown
    )
    run = experiment().run
    stored = record(run["path"])
    assert stored["steps"] == 2 * -(-stored["data"]["train"]["rows"] // 4)
    assert (
        pf.pretrained(f"{run['path']}/hf").vocab_size
        == Tokenizer.load(f"{run['path']}/hf").size
        == 33
    )
    adapted = experiment("plan", "--set", "lora.rank=2").run["spec"]
    assert adapted["sft"]["lora"]["embeddings"] and adapted["lora"] is None


@pytest.mark.parametrize(
    ("bad", "message", "setting"),
    [
        ({"completion": "w1 " * 60}, "lose 50% of its chats.*train.seq_len", "data.max_dropped"),
        ({"completion": "w2", "stopped": False}, "10 cut off.*max_tokens", "data.max_dropped"),
        ({"completion": "other words"}, "of the tokens are unknown", "data.max_unknown"),
    ],
)
def test_chats_of_which_many_would_be_lost_are_refused(tmp_path, bad, message, setting):
    rows = [*chats(10, 3), *[{"prompt": "w1"} | bad] * 10]
    with pytest.raises(pf.InputError, match=message):
        prepared(tmp_path, rows, {})
    kept = prepared(tmp_path, rows, {setting: 0.5})[1].describe(None)["train"]["kept"]
    assert kept == (20 if setting == "data.max_unknown" else 10)
