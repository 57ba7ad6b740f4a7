"""What a model is asked to go on from: plain text, or the turns of a chat."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pinfold.data.chat.turns import Message, read_turns, template_variables
from pinfold.data.formats.fields import refuse_media
from pinfold.data.formats.records import RowRecord
from pinfold.data.sets.asking import QUESTIONS, asking_field, read_asked
from pinfold.data.sets.pair_layouts import history_turns, system_turn
from pinfold.data.tokens.decoding import Decode
from pinfold.spec.errors import InputError, brief

_TOKEN_FIELDS = ("prompt_ids", "prompt_token_ids", "input_ids")
_FIELDS = ("messages", "conversations", "prompt", *QUESTIONS)


@dataclass(frozen=True)
class Prompt:
    content: str | list[Message]
    where: object = "A prompt"
    variables: Mapping[str, Any] = field(default_factory=dict)
    """The variables that the chat template gets beside the turns."""
    max_tokens: int | None = None
    """This prompt's limit on new tokens, which replaces the limit set for all prompts."""
    row: Mapping[str, Any] = field(default_factory=dict)
    fields: tuple[str, ...] = ()
    """The fields of its row that the prompt was read from, the main one first."""
    tokens: list[int] | None = None
    """The prompt's ids, if it has been encoded already, or was given as ids and has no text."""
    decode: Decode | None = None
    """A benchmark's own way to decode what follows the prompt."""

    @property
    def shown(self) -> str:
        if isinstance(self.content, str):
            return self.content or " ".join(map(str, self.tokens or ()))
        return "\n".join(f"{turn['role']}: {turn['content']}" for turn in self.content)

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")


def prompt_of(given: object, where: str) -> Prompt:
    """Return the prompt for a text, a list of turns or ids, or a row as a file holds it."""
    row = given if isinstance(given, dict) else {"prompt": _as_plain(given)}
    return read_prompt(RowRecord.of(row, where, split=""))


def text_of(given: object, where: str) -> Prompt:
    """Return a whole text to be scored, from a string, token ids, or turns that end in any role."""
    record = RowRecord.of({"text": (given := _as_plain(given))}, where, split="")
    if isinstance(given, str):
        return Prompt(given, where)
    if not (isinstance(given, list) and given):
        raise record.error(f"give text, or a list of token ids or of turns, not {brief(given)}.")
    if ids := _token_ids(record, "text"):
        return Prompt("", where, tokens=ids)
    return Prompt(read_turns(record, given, "user"), where)


def _as_plain(given: Any) -> object:
    """Turn an array of NumPy, JAX or torch, or a sequence of their numbers, into a list."""
    if isinstance(given, list | tuple):
        return [entry.item() if getattr(entry, "shape", None) == () else entry for entry in given]
    return given.tolist() if hasattr(given, "tolist") else given


def read_prompt(record: RowRecord, column: str = "text") -> Prompt:
    """Return a row's prompt, from `column` if the source sets one, or else from the usual fields.

    `text` and `input` are tried last, and token ids after them.
    """
    names = (*_FIELDS, "text", "input", *_TOKEN_FIELDS) if column == "text" else (column.lower(),)
    if not (name := asking_field(record, names) if column == "text" else record.named(names)):
        raise record.lacking(f"a prompt is in one of the fields {', '.join(names)}", "prompt")
    refuse_media(record)
    if ids := _token_ids(record, name):
        return Prompt(
            "", record.where, {}, _limit(record), record.fields, (name, "max_tokens"), ids
        )
    content, used = read_asked(record, name)
    if isinstance(content, dict) or content == []:
        raise record.error(f"the prompt must be text or a list of turns, not {brief(content)}.")
    variables, opening = template_variables(record), system_turn(record) + history_turns(record)
    if isinstance(content, list) or opening or variables:
        turns = read_turns(record, content, "user")
        if not turns or turns[-1]["role"] == "assistant":
            raise record.error(
                "a chat must end with a turn for the model to reply to. Remove its last reply."
            )
        content = turns if turns[0]["role"] == "system" else opening + turns
    used += ["system", "system_prompt", "history", "chat_template_kwargs", "max_tokens"]
    return Prompt(content, record.where, variables, _limit(record), record.fields, tuple(used))


def _token_ids(record: RowRecord, name: str) -> list[int] | None:
    """Return a field's token ids, or None if it holds text or turns."""
    value = record.fields[name]
    if name in _TOKEN_FIELDS and isinstance(value, str):  # A CSV holds a list as its text.
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    entries = value if isinstance(value, list | tuple) else ()
    if not (name in _TOKEN_FIELDS or any(isinstance(entry, int | float) for entry in entries)):
        return None
    if not (entries and all(type(entry) is int for entry in entries)):
        raise record.error(f"token ids must be a list of whole numbers, not {brief(value)}.")
    return list(entries)


def _limit(record: RowRecord) -> int | None:
    limit = record.fields.get("max_tokens")
    if limit in (None, ""):
        return None
    with contextlib.suppress(ValueError):
        if (number := float(str(limit))) >= 1 and number.is_integer():
            return int(number)
    raise record.error(f"'max_tokens' must be a whole number above 0, not {brief(limit)}.")
