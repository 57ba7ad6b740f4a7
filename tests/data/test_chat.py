"""Exactly the replies are scored, and nothing of a row is lost, under templates of many habits."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold import InputError
from pinfold.data.chat.formatting import Chat
from pinfold.data.formats.records import RowRecord
from pinfold.data.sets.pairs import PairEncoder
from pinfold.data.tokens.tokenizer import Tokenizer
from support import ROOT

FOLDER = str(ROOT / "experiments/exp4634/tokenizer")
TOKENIZER = Tokenizer.load(FOLDER)
SHORT = {"<|im_start|>": "^", "<|im_end|>": "$", "<|endoftext|>": "#"}


def template(body="{{ t.content }}", close="<|im_end|>", first="", header="{{ t.role }}:"):
    """Its replies are marked too, so that transformers can say which they are."""
    return (
        f"{first}{{% for t in messages %}}<|im_start|>{header}"
        f"{{% if t.role == 'assistant' %}}{{% generation %}}{body}{close}{{% endgeneration %}}"
        "{% else %}{{ t.content }}<|im_end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )


CALLS = "{% for c in t.tool_calls or [] %}call {{ c.function | tojson }}{% endfor %}"
TOOLS = "{% if tools is not none %}Tools {{ tools | tojson }}{% endif %}"
THINKS = (
    "{% set parts = t.content.split('</think>') %}{% if loop.last %}<think>"
    "{{ t.reasoning_content or (parts[0].replace('<think>', '') if parts[1:]) }}</think>{% endif %}"
    "{{ parts[-1] }}"
)
HABITS = {
    "plain": template(),
    "trims": template("{{ t.content | trim }}"),
    "ends the last reply with its EOS": template(
        close="{{ eos_token if loop.last else '<|im_end|>' }}"
    ),
    "opens with its EOS": template(first="{{ eos_token }}", close="{{ eos_token }}"),
    "has a system turn of its own": template(first="<|im_start|>system:Be kind.<|im_end|>"),
    "pads before it closes": template("{{ t.content }} "),
}


def chat(*texts):
    turns = [one if isinstance(one, dict) else {"content": one} for one in texts]
    return [{"role": ("user", "assistant")[n % 2]} | turn for n, turn in enumerate(turns)]


def encode(row, text=HABITS["plain"], ignore=()):
    return PairEncoder(TOKENIZER, text, 10**6).encode(RowRecord.of(row, "here", frozenset(ignore)))


def shown(row, text=HABITS["plain"], ignore=()):
    """Each side, with its scored stretches in brackets."""
    sides = []
    for option in encode(row, text, ignore).options:
        side = ""
        marked = zip(option.tokens.tolist(), option.scored, strict=True)
        for is_scored, group in itertools.groupby(marked, lambda one: one[1]):
            part = TOKENIZER.backend.decode([one for one, _ in group], skip_special_tokens=False)
            side += f"[{part}]" if is_scored else part
        for token, short in SHORT.items():
            side = side.replace(token, short)
        sides.append(side)
    return sides


ROW = {"prompt": "Q", "chosen": "Yes", "rejected": "No"}


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize(
    "texts",
    [
        ("A fruit?", "Plum."),
        ("Say yes", "yes", "yes", "yes", "assistant:", "user:"),
        ("Two?", "2", "Sure?", '"Δύο" 🙂', "And?", "?!"),
        ("\nA poem ", "Roses\n\nare red. ", "𠀀", "𠀁 is rare\n"),
    ],
)
def test_ids_and_masks_are_those_of_transformers(habit, texts):
    from transformers import AutoTokenizer

    sides = {"chosen": chat(*texts), "rejected": chat(texts[0], "No")}
    theirs = AutoTokenizer.from_pretrained(FOLDER)
    for option, turns in zip(encode(sides, HABITS[habit]).options, sides.values(), strict=True):
        wanted = theirs.apply_chat_template(
            turns, chat_template=HABITS[habit], return_assistant_tokens_mask=True
        )
        assert option.tokens.tolist() == wanted["input_ids"]
        assert option.scored.tolist() == list(map(bool, wanted["assistant_masks"]))


def test_a_token_that_opens_a_users_turn_closes_no_reply():
    text = (
        "{% for t in messages %}<|im_start|>{{ t.role }}:{{ t.content }}{% endfor %}{{ eos_token }}"
    )
    row = {"chosen": chat("Q", "Yes", "Why", "So"), "rejected": chat("Q", "No")}
    assert shown(row, text)[0] == "^user:Q^assistant:[Yes]^user:Why^assistant:[So#]"


def test_two_sides_are_scored_from_where_their_tokens_part():
    assert shown(ROW | {"chosen": "<think>Hm</think>Yes"}, template(THINKS)) == [
        "^user:Q$^assistant:<think>[Hm</think>Yes$]",
        "^user:Q$^assistant:<think>[</think>No$]",
    ]


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "Thinking"])
def test_reasoning_reaches_the_template_under_the_name_that_it_uses(name):
    row = {side: chat("Q", {"content": "Yes", name: side}) for side in ("chosen", "rejected")}
    assert shown(row, template(THINKS))[1] == "^user:Q$^assistant:[<think>rejected</think>Yes$]"
    assert encode(row, ignore=["reasoning"]) == "identical"


CALL = {"type": "function", "id": "a1", "function": {"name": "tide", "arguments": {"at": 6}}}
TOOL = {"type": "function", "function": {"name": "tide"}}
CALLING = {"content": None, "tool_calls": [CALL]}


@pytest.mark.parametrize("tools", [[TOOL], json.dumps([TOOL])])
@pytest.mark.parametrize(("closing", "short"), [("<|im_end|>", "$"), ("<|im_start|>", "^")])
def test_tools_and_their_calls_reach_the_tokens(tools, closing, short):
    answer = {"role": "tool", "content": "6:10", "name": "tide", "tool_call_id": "a1"}
    row = {
        "tools": tools,
        "chosen": chat("Q", CALLING, answer, "Soon"),
        "rejected": chat("Q", "No"),
    }
    close = f"{{{{ '{closing}' if t.tool_calls else '<|im_end|>' }}}}"
    assert shown(row, template("{{ t.content }}" + CALLS, close, TOOLS))[0] == (
        f"Tools {json.dumps([TOOL])}^user:Q$^assistant:[call {json.dumps(CALL['function'])}{short}]"
        "^tool:6:10$^assistant:[Soon$]"
    )


NO_SYSTEM = template().replace("in messages", "in messages if t.role != 'system'")
STRIPS = template("{{ t.content.split('</think>')[-1] }}")
LOSSES = [
    ("tools", {"tools": [TOOL]}, template()),
    ("documents", {"documents": [{"title": "A", "text": "Tides are high."}]}, template()),
    ("enable_thinking", {"chat_template_kwargs": {"enable_thinking": False}}, template()),
    ("system", {"system": "Be brief."}, NO_SYSTEM),
    ("reasoning", {"chosen": "<think>Hm</think>Yes"}, STRIPS),
    ("reasoning", {"chosen": chat("Q", {"content": "Yes", "thinking": "Hm"})[1]}, template()),
    ("tool_calls", {"chosen": chat("Q", CALLING | {"content": "Yes"})[1]}, template()),
    ("context", {"context": "Tides"}, template()),
    ("context", {"context": "Yes"}, template()),
    ("passage", {"passage": [1, 2]}, template()),
    (
        "tools",
        {"tools": [{"name": "tide", "description": "High water"}]},
        template(first="{{ tools and tools[0].name or '' }}"),
    ),
    ("story_so_far", {"story_so_far": "It was night."}, template()),
    ("instruction", {"instruction": "Answer in French."}, template()),
    (
        "history",
        {"history": [["a b", "c"]], "chosen": chat("Q", "Yes"), "rejected": chat("Q", "No")},
        template(),
    ),
    ("images", {"images": ["kite.png"]}, template()),
    (
        "image_url",
        {"prompt": chat([{"type": "image_url", "image_url": "a"}, {"text": "Q"}])},
        template(),
    ),
    ("audio", {"prompt": chat({"content": "Q", "audio": {"bytes": b"x"}})}, template()),
    ("weight", {"chosen": chat("Q", {"content": "Yes", "weight": 0})[1]}, template()),
]


@pytest.mark.parametrize(("name", "changes", "text"), LOSSES, ids=[one[0] for one in LOSSES])
def test_what_would_be_lost_is_refused_by_name_until_it_is_ignored(name, changes, text):
    with pytest.raises(InputError, match=f"here: '{name}' would not .*data.train.ignore={name}"):
        encode(ROW | changes, text)
    assert shown(ROW | changes, text, [name]) == shown(ROW, text)


def test_a_turn_that_the_template_cuts_or_skips_is_refused():
    with pytest.raises(InputError, match="chat_template leaves out text of turn 2"):
        encode(ROW | {"chosen": "Yes, indeed"}, template("{{ t.content[:5] }}"))
    row = ROW | {"prompt": chat("Q", "Asking", {"role": "tool", "content": "6:10"})}
    with pytest.raises(InputError, match="text of turn 3, the tool's"):
        encode(row, template().replace("in messages", "in messages if t.role != 'tool'"))


def test_labels_and_copies_are_harmless_and_the_rest_is_counted():
    labels = {
        "id": "a b",
        "score_chosen": 9.5,
        "model_name": "GPT 4 é",
        "has_image": "no",
        "images": [],
    }
    labels |= {"meta": {"why": "It is longer."}, "messages": chat("Q", "Yes"), "weight": 1.0}
    assert shown(ROW | labels) == shown(ROW) and encode(ROW | labels).losses == []
    earlier = chat({"content": "P", "name": "Ann"}, "<think>Hm</think>A", "Q")
    assert set(encode(ROW | {"prompt": earlier, "batch": "b7"}, template(THINKS)).losses) == {
        "the field 'batch' is not used (put its text into a turn, or name it in data.train.ignore)",
        "the template does not use a turn's 'name'",
        "the template leaves out the prompt's earlier reasoning",
    }


@pytest.mark.parametrize("name", ["raw_context", "patient_notes", "task", "source"])
def test_a_sentence_under_a_labels_name_is_counted(name):
    (note,) = encode(ROW | {name: "Put this into French."}).losses
    assert name in note


def test_a_call_whose_arguments_the_template_drops_is_refused():
    names_only = template("{{ t.content }}{{ t.tool_calls[0].function.name if t.tool_calls }}")
    with pytest.raises(InputError, match="'tool_calls' would not"):
        encode(ROW | {"chosen": chat("Q", CALLING)[1]}, names_only)


@pytest.mark.parametrize(
    "prompt",
    ["<|im_start|>user:Q<|im_end|><|im_start|>assistant:", "<s>[INST] Q [/INST]", "<|endoftext|>Q"],
)
def test_a_template_is_applied_once(prompt):
    with pytest.raises(InputError, match="through a chat template already") as raised:
        encode(ROW | {"prompt": prompt, "system": "Be brief."})
    joining = str(raised.value).partition("them: ")[2]
    assert shown(ROW | {"prompt": prompt}, joining)[0].endswith("[Yes#]")


def test_special_tokens_appear_once():
    closed = ROW | {
        "prompt": chat("P", "A<|im_end|>\n", "Q"),
        "chosen": "Yes<|im_end|><|endoftext|>",
    }
    assert shown(closed)[0] == "^user:P$^assistant:A$^user:Q$^assistant:[Yes$]"
    assert encode(ROW | {"chosen": "Yes<|im_end|><|im_start|>user:Hi"}) == "with_special_tokens"


_PIECES = st.sampled_from(["Hi", "tide", " ", "\n", ".", "(", "é", "字", "assistant:", "7"])
_TURNS = st.lists(
    st.lists(_PIECES, min_size=1, max_size=5).map("".join).filter(str.strip), min_size=2
)


@pytest.mark.parametrize("habit", HABITS)
@settings(max_examples=25)
@given(_TURNS)
def test_a_plain_chat_is_scored_alike_with_and_without_its_second_rendering(habit, texts):
    turns = chat(*texts[: len(texts) // 2 * 2])
    quick, traced = Chat(TOKENIZER, HABITS[habit]), Chat(TOKENIZER, HABITS[habit])
    traced._plain.trace = lambda *_: None
    ours, expected = (one.encode(turns[:1], turns[1:]) for one in (quick, traced))
    assert ours.tokens.tolist() == expected.tokens.tolist()
    assert ours.scored.tolist() == expected.scored.tolist()
    places = [[(r.text_start, r.end) for r in one.replies.values()] for one in (ours, expected)]
    assert places[0] == places[1]
