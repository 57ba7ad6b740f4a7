"""The layouts in which preference pairs are published, each read as two transcripts."""

import os
import re
from dataclasses import dataclass

from pinfold.data.records import Record
from pinfold.spec.errors import brief

Message = dict[str, str]
_SIDES = (
    ("chosen", "chosen_response", "response_chosen"),
    ("rejected", "rejected_response", "response_rejected"),
)
_PROMPTS = ("conversations", "prompt", "question", "instruction", "query", "input", "messages")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_KNOWN_ROLES = ("system", "user", "assistant", "tool")
_HH_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_HH_REPLY = "\n\nAssistant:"


@dataclass(frozen=True)
class Pair:
    prompt: list[Message]
    """The turns that both transcripts open with."""
    chosen: list[Message]
    rejected: list[Message]


def read_pair(record: Record) -> Pair:
    sides = [record.first(names) for names in _SIDES]
    if not all(record.names.intersection(names) for names in _SIDES):
        raise record.error(
            "a preference pair needs the fields 'chosen' and 'rejected', and this row has: "
            f"{', '.join(list(record.fields)[:20]) or 'none'}. Rename them, or remove the row."
        )
    if None in sides:
        return Pair([], [], [])
    given = [record.fields[name] for name in _PROMPTS if name in record.fields]
    # Turns that still wait for a reply are the whole prompt, where text beside them is its last.
    prompt = next(filter(lambda one: _awaits_reply(record, one), given), record.first(_PROMPTS))
    if all(isinstance(side, str) for side in sides) and not isinstance(prompt, list):
        opening = "" if prompt is None else record.text(prompt, "the prompt")
        texts = [record.text(side, "a reply") for side in sides]
        if all(map(_opens_a_dialogue, texts)):
            return _from_hh(record, *texts)
        if _opens_a_dialogue(opening) and _HH_REPLY in opening:
            return _from_hh(record, *(opening + text for text in texts))
    chosen, rejected = (_transcript(record, prompt, _turns(record, s, "assistant")) for s in sides)
    # A side's last turn is its reply, even where the other side has the same one.
    shared = len(os.path.commonprefix([_key(chosen[:-1]), _key(rejected[:-1])]))
    return Pair(chosen[:shared], chosen[shared:], rejected[shared:])


def _opens_a_dialogue(text: str) -> bool:
    return text.lstrip().startswith("Human:")


def _from_hh(record: Record, chosen: str, rejected: str) -> Pair:
    """Anthropic's HH. A reply may itself hold markers, so the cut is made in the shared text."""
    chosen, rejected = (text.replace("\r\n", "\n") for text in (chosen, rejected))
    cut = os.path.commonprefix([chosen, rejected]).rfind(_HH_REPLY)
    if cut < 0:
        raise record.error(
            "the transcripts differ before their first 'Assistant:'. Remove the row."
        )
    _, *parts = _HH_TURN.split(chosen[:cut])
    prompt = _system(record)
    for speaker, text in zip(parts[::2], parts[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        if prompt and prompt[-1]["role"] == role:  # Many templates insist that roles alternate.
            prompt[-1]["content"] += f"\n\n{text.strip()}"
        else:
            prompt.append({"role": role, "content": text.strip()})
    replies = (text[cut + len(_HH_REPLY) :].strip() for text in (chosen, rejected))
    return Pair(prompt, *([{"role": "assistant", "content": reply}] for reply in replies))


def _transcript(record: Record, prompt: object, side: list[Message]) -> list[Message]:
    """A side that does not open with a reply is whole, and a prompt beside it is only a copy."""
    if side and side[0]["role"] == "assistant":
        if prompt is None:
            raise record.error(
                f"these replies have no prompt. Put it in one of: {', '.join(_PROMPTS)}."
            )
        more = record.fields.get("input")
        if isinstance(prompt, str) and more and more != prompt:  # Alpaca's layout.
            prompt += "\n\n" + record.text(more, "'input'")
        side = _history(record) + _turns(record, prompt, "user") + side
    return side if not side or side[0]["role"] == "system" else _system(record) + side


def _awaits_reply(record: Record, turns: object) -> bool:
    is_dialogue = isinstance(turns, list) and turns and isinstance(turns[-1], dict)
    return bool(is_dialogue) and _turns(record, turns, "user")[-1]["role"] != "assistant"


def _history(record: Record) -> list[Message]:
    """Alpaca's earlier exchanges."""
    history = record.fields.get("history", [])
    if not isinstance(history, list) or not all(
        isinstance(h, list) and len(h) == 2 for h in history
    ):
        raise record.error("'history' must be a list of [question, answer] lists.")
    return [
        {"role": role, "content": record.text(text, "a turn of 'history'")}
        for exchange in history
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def _system(record: Record) -> list[Message]:
    text = record.fields.get("system")
    return [{"role": "system", "content": record.text(text, "'system'")}] if text else []


def _turns(record: Record, value: object, role: str) -> list[Message]:
    if isinstance(value, str):
        return [{"role": role, "content": record.text(value, "a turn")}]
    return [_message(record, one) for one in (value if isinstance(value, list) else [value])]


def _message(record: Record, value: object) -> Message:
    turn = Record.of(value, record.where)
    speaker, content = turn.first(["role", "from"]), turn.first(["content", "value"])
    name = str(speaker).strip().lower()
    role = _ROLES.get(name, name)
    if role not in _KNOWN_ROLES:
        raise record.error(
            f"a turn's role cannot be {brief(speaker)}. Choose from: {', '.join(_KNOWN_ROLES)}."
        )
    if turn.fields.get("tool_calls"):
        raise record.error("tool calls are not supported. Write them into the turn's content.")
    if isinstance(content, list):
        parts = (Record.of(part, record.where).fields.get("text", part) for part in content)
        content = "".join(record.text(part, "a turn's content") for part in parts)
    return {"role": role, "content": record.text(content, "a turn's content")}


def _key(turns: list[Message]) -> list[str]:
    return [f"{turn['role']}:{turn['content']}" for turn in turns]
