"""The layouts in which preference pairs are published, each read as two transcripts."""

import dataclasses
import itertools
import os
import re
from dataclasses import dataclass, field
from typing import Any

from pinfold.data.chat.turns import (
    Message,
    read_turns,
    refuse_weights,
    template_variables,
    text_turn,
)
from pinfold.data.formats.fields import squeezed, unread_fields
from pinfold.data.formats.records import RowRecord
from pinfold.data.sets.asking import QUESTIONS, asking_field, has_roles, read_asked

_SIDES = (
    ("chosen", "chosen_response", "response_chosen", "chosen_messages"),
    ("rejected", "rejected_response", "response_rejected", "rejected_messages"),
)
PROMPTS = ("conversations", "prompt", *QUESTIONS, "input", "inputs", "messages")
FOR_TEMPLATES = ("tools", "documents", "chat_template_kwargs", "enable_thinking")
_HH_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_HH_REPLY = "\n\nAssistant:"


@dataclass(frozen=True)
class Pair:
    prompt: list[Message]
    """The turns that both transcripts open with."""
    chosen: list[Message]
    rejected: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)
    """The chat template's variables, such as `tools`."""
    losses: list[str] = field(default_factory=list)


def read_pair(record: RowRecord) -> Pair:
    if not all(record.names.intersection(names) for names in _SIDES):
        raise record.lacking("a preference pair needs the fields 'chosen' and 'rejected'", "chosen")
    used = [record.named(names) or "" for names in _SIDES]
    if not all(used):
        return Pair([], [], [])
    pair = _transcripts(record, [record.fields[name] for name in used])
    if not (pair.chosen and pair.rejected):
        return pair
    replies = (turn for turn in (*pair.chosen, *pair.rejected) if turn["role"] == "assistant")
    for fields in (record.fields, *replies):
        refuse_weights(record, fields)

    turns = [*pair.prompt, *pair.chosen, *pair.rejected]
    dialogues = (name for name in (*PROMPTS, "history") if name in record.fields)
    used += [*FOR_TEMPLATES, *(name for name in dialogues if is_among(turns, record, name))]
    # Whole transcripts may diverge before their last turns, and both contain the row's prompt.
    asked = [*pair.prompt, *pair.chosen[:-1], *pair.rejected[:-1]]
    losses = unread_fields(record, used, asked, turns, "Put its text into a turn")
    return dataclasses.replace(pair, variables=template_variables(record), losses=losses)


def _transcripts(record: RowRecord, sides: list[Any]) -> Pair:
    prompts = [record.fields[name] for name in PROMPTS if name in record.fields and name != "turns"]
    # Prefer turns that await a reply: they are the whole prompt, and text is only its last turn.
    prompt = next(filter(lambda value: _awaits_reply(record, value), prompts), prompt_in(record))
    if all(isinstance(side, str) for side in sides) and not isinstance(prompt, list):
        opening = "" if prompt is None else record.text(prompt, "the prompt")
        texts = [record.text(side, "a reply") for side in sides]
        if all(map(_opens_a_dialogue, texts)):
            return _from_hh(record, *texts)
        if _opens_a_dialogue(opening) and _HH_REPLY in opening:
            return _from_hh(record, *(opening + text for text in texts))
    chosen, rejected = (
        with_prompt(record, prompt, read_turns(record, side, "assistant")) for side in sides
    )
    # A side's last turn is its reply, even where the other side has the same one.
    both = zip(chosen[:-1], rejected[:-1], strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda turns: turns[0] == turns[1], both))
    return Pair(chosen[:shared], chosen[shared:], rejected[shared:])


def is_among(turns: list[Message], record: RowRecord, name: str) -> bool:
    """Return whether a field holds a dialogue whose turns are all among `turns`."""
    value = record.fields[name]
    if isinstance(value, str) and _opens_a_dialogue(value):
        # Here one speaker's turns may have been joined, or a reply may have been left open.
        all_text = squeezed(turns)
        return all(squeezed(text) in all_text for text in _HH_TURN.split(value)[::2])
    if name == "turns" and isinstance(value, list) and not has_roles(value):
        return record.named(PROMPTS) == name  # Its first message is the prompt.
    if name == "history" and isinstance(value, list) and all(isinstance(v, list) for v in value):
        field_turns = history_turns(record)
    elif isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        field_turns = read_turns(record, value, "user")
    else:
        return False
    known = {(turn["role"], squeezed(turn)) for turn in turns}
    return all((turn["role"], squeezed(turn)) in known for turn in field_turns)


def _opens_a_dialogue(text: str) -> bool:
    return text.lstrip().startswith("Human:")


def _from_hh(record: RowRecord, chosen: str, rejected: str) -> Pair:
    """Split two transcripts in the layout of Anthropic's HH into a prompt and two replies.

    A reply may itself hold speaker markers, so the cut is made in the text that both share.
    """
    chosen, rejected = (text.replace("\r\n", "\n") for text in (chosen, rejected))
    cut = os.path.commonprefix([chosen, rejected]).rfind(_HH_REPLY)
    if cut < 0:
        raise record.error(
            "the transcripts differ before their first 'Assistant:'. Remove the row."
        )
    _, *parts = _HH_TURN.split(chosen[:cut])
    prompt = system_turn(record)
    for speaker, text in zip(parts[::2], parts[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        if prompt and prompt[-1]["role"] == role:  # Many templates insist that roles alternate.
            prompt[-1]["content"] += f"\n\n{text.strip()}"
        else:
            prompt.append(text_turn(record, role, text.strip()))
    first, second = (text[cut + len(_HH_REPLY) :].strip() for text in (chosen, rejected))
    return Pair(
        prompt, read_turns(record, first, "assistant"), read_turns(record, second, "assistant")
    )


def prompt_in(record: RowRecord) -> Any:
    """Return the text or the turns that a row's replies answer, or None if it has neither."""
    name = asking_field(record, PROMPTS)
    return read_asked(record, name)[0] if name else None


def with_prompt(record: RowRecord, prompt: object, side: list[Message]) -> list[Message]:
    """Return a side's whole transcript, with the prompt and any system turn put before it.

    A side that does not open with a reply is whole already, and a prompt beside it is only a copy.
    """
    if side and side[0]["role"] == "assistant":
        if prompt is None:
            raise record.error(
                f"these replies have no prompt. Put it in one of: {', '.join(PROMPTS)}."
            )
        side = history_turns(record) + read_turns(record, prompt, "user") + side
    return side if not side or side[0]["role"] == "system" else system_turn(record) + side


def _awaits_reply(record: RowRecord, turns: object) -> bool:
    is_dialogue = isinstance(turns, list) and turns and isinstance(turns[-1], dict)
    read = read_turns(record, turns, "user") if is_dialogue else []
    return bool(read) and read[-1]["role"] != "assistant"


def history_turns(record: RowRecord) -> list[Message]:
    """Return the turns in `history`, where Alpaca's layout keeps earlier exchanges."""
    history = record.fields.get("history", [])
    if not isinstance(history, list) or not all(
        isinstance(h, list) and len(h) == 2 for h in history
    ):
        raise record.error("'history' must be a list of [question, answer] lists.")
    return [
        text_turn(record, role, text, "a turn of 'history'")
        for exchange in history
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def system_turn(record: RowRecord) -> list[Message]:
    text = record.first(["system", "system_prompt"])
    return [text_turn(record, "system", text, "'system'")] if text else []
