"""Converting a chat's turns from their published layouts to the one that templates take."""

import json
import re
from typing import Any

from pinfold.data.formats.fields import refuse_media
from pinfold.data.formats.records import RowRecord
from pinfold.data.formats.set_rows import ROLE_KEYS
from pinfold.spec.errors import brief

Message = dict[str, Any]
"""One turn: its `role` and `content`, which are text, and whatever other fields it has."""
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
THINKING_TAGS = re.compile(r"</?think>")
MAX_NESTING = 32
_THINKING = re.compile(r"\A.*</think>\s*", re.DOTALL)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= {"prompter": "user"}
_ROLES |= {"function_call": "assistant", "observation": "tool", "function": "tool"}
_KNOWN_ROLES = ("system", "user", "assistant", "tool")
_PLAIN_ROLES = {role: role for role in _KNOWN_ROLES} | {"human": "user", "gpt": "assistant"}
_CONTENT_KEYS = ("content", "value", "parts", "text")
_PART_KEYS = ("text", "value", "thinking", "content")
_TEXT_PARTS = ("text", "input_text", "output_text")
_WEIGHTS = {"weight": 1, "loss_weight": 1, "loss_mask": 1, "loss": 1, "masked": 0, "mask": 0}
_WEIGHTS |= {"train": 1, "training": 1, "trainable": 1, "train_on_turn": 1}
"""Other tools' ways to score a turn less, each with the value that changes nothing."""


def read_turns(record: RowRecord, value: object, role: str) -> list[Message]:
    """Return the turns that a field's value holds. Bare text becomes one turn of `role`."""
    if isinstance(value, str):
        return [text_turn(record, role, value)]
    turns = (_turn(record, item) for item in (value if isinstance(value, list) else [value]))
    return [turn for turn in turns if turn["role"] != "system" or "system" not in record.ignored]


def text_turn(record: RowRecord, role: str, value: object, what: str = "a turn") -> Message:
    text = record.text(value, what)
    if role == "assistant" and _ignores_reasoning(record):
        text = _THINKING.sub("", text)
    return {"role": role, "content": text}


def template_variables(record: RowRecord) -> dict[str, Any]:
    """Return the row's fields that transformers hands to a template beside the turns."""
    variables = {
        name: _objects(record, record.fields[name], name)
        for name in ("tools", "documents")
        if record.fields.get(name)
    }
    options = _parsed(record, record.fields.get("chat_template_kwargs") or {}, "its options")
    if not isinstance(options, dict) or "messages" in options:
        raise record.error(f"'chat_template_kwargs' must hold options, not {brief(options)}.")
    if "enable_thinking" in record.fields:
        variables["enable_thinking"] = record.fields["enable_thinking"]
    options = {name: value for name, value in options.items() if name not in record.ignored}
    return options | {name: value for name, value in variables.items() if value != []}


def refuse_weights(record: RowRecord, fields: dict[str, Any]) -> None:
    for name in filter(_WEIGHTS.__contains__, fields):
        value, neutral = fields[name], _WEIGHTS[name]
        if value != neutral and (isinstance(value, bool) or name.endswith(("weight", "mask"))):
            raise record.lost(name, "Every reply after the prompt counts alike. Remove the row")


def is_scored(record: RowRecord, reply: Message) -> bool:
    """Return whether a reply counts in the loss, and remove its weight fields.

    A weight of zero, or another tool's flag, keeps a reply only as context.
    """
    scored = True
    for name in _WEIGHTS.keys() & reply.keys():
        if reply[name] not in (0, 1):
            raise record.lost(name, "A reply counts whole or not at all. Make it 0 or 1")
        scored &= reply.pop(name) == _WEIGHTS[name]
    return scored


def is_blank(reply: Message) -> bool:
    return not (THINKING_TAGS.sub("", reply["content"]).strip() or reply.get("tool_calls"))


def _turn(record: RowRecord, value: object) -> Message:
    # Nearly every turn has just these two fields, and needs none of the checks below.
    if isinstance(value, dict) and len(value) == 2 and not record.ignored:
        speaker, content = (
            value.get("role") or value.get("from"),
            value.get("content", value.get("value")),
        )
        if isinstance(content, str) and isinstance(speaker, str) and speaker in _PLAIN_ROLES:
            return text_turn(record, _PLAIN_ROLES[speaker], content, "a turn's content")
    turn = record.inner(value)
    refuse_media(turn)
    keys = turn.named(ROLE_KEYS), turn.named(_CONTENT_KEYS)
    speaker, content = turn.first(ROLE_KEYS), turn.first(_CONTENT_KEYS)
    name = str(speaker).strip().lower()
    role = _ROLES.get(name, name)
    if role not in _KNOWN_ROLES:
        raise record.error(
            f"a turn's role cannot be {brief(speaker)}. Choose from: {', '.join(_KNOWN_ROLES)}."
        )
    unwanted = [*keys, "from", *(REASONING_FIELDS if _ignores_reasoning(record) else ())]
    more = {k: v for k, v in turn.fields.items() if k not in unwanted and v not in ("", [], {})}
    _check_nesting(record, more, "a turn")
    if name == "function_call":  # ShareGPT's layout, where the content is the call.
        calls = _objects(record, content, "function_call")
        more["tool_calls"], content = [{"type": "function", "function": call} for call in calls], ""
    if "function_call" in more and "tool_calls" not in more:  # OpenAI's earlier layout.
        call = _parsed(record, more.pop("function_call"), "'function_call'")
        more["tool_calls"] = [{"type": "function", "function": call}]
    if "tool_calls" in more:
        more["tool_calls"] = _objects(record, more["tool_calls"], "tool_calls")
    if isinstance(content, list):
        content = "".join(_part(record, part, more) for part in content)
    if content is None and (more or turn.names.intersection(_CONTENT_KEYS)):
        content = ""
    return text_turn(record, role, content, "a turn's content") | more


def _part(record: RowRecord, value: object, fields: Message) -> str:
    """Return the text of one part of a turn. Reasoning and calls go into the turn's `fields`."""
    if isinstance(value, str):
        return value
    part = record.inner(value)
    refuse_media(part)
    kind, content = str(part.fields.get("type", "text")).lower(), part.first(_PART_KEYS)
    is_reasoning = kind in REASONING_FIELDS or part.fields.get("thought") is True
    if kind in record.ignored or (is_reasoning and _ignores_reasoning(record)):
        return ""
    if is_reasoning:
        thought = record.text(content, "a turn's reasoning")
        fields["reasoning_content"] = fields.get("reasoning_content", "") + thought
        return ""
    if kind == "tool_call" and "value" in part.fields:  # LLaMA-Factory's layout.
        calls = [{"type": "function", "function": call} for call in _objects(record, content, kind)]
        fields["tool_calls"] = [*fields.get("tool_calls", ()), *calls]
        return ""
    if kind in _TEXT_PARTS:
        return record.text(value if content is None else content, "a turn's content")
    raise record.lost(kind, "A turn's content may have parts of text alone. Write it as one")


def _objects(record: RowRecord, value: object, name: str) -> list[dict[str, Any]]:
    parsed = _parsed(record, value, repr(name))
    items = [parsed] if isinstance(parsed, dict) else parsed
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise record.error(f"{name!r} must be a list of objects, not {brief(value)}.")
    return items


def _parsed(record: RowRecord, value: object, what: str) -> Any:
    """Return a value, parsed first if it is JSON text.

    Data sets keep tools, calls and options as JSON text, since their shapes vary from row to row.
    """
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise record.error(f"{what} is text, and not JSON: {brief(value)}. Fix the row.") from None
    _check_nesting(record, parsed, what)
    return parsed


def _check_nesting(record: RowRecord, value: object, what: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = (v.values() if isinstance(v, dict) else v for v in level if _nests(v))
        if not (level := [inner for items in nested for inner in items]):  # type: ignore[attr-defined]
            return
    raise record.error(f"{what} is nested more than {MAX_NESTING} deep. Flatten it.")


def _nests(value: object) -> bool:
    return isinstance(value, dict | list)


def _ignores_reasoning(record: RowRecord) -> bool:
    return "reasoning" in record.ignored
