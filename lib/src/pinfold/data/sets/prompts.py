"""What a model is asked to go on from: plain text, or the turns of a chat."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pinfold.data.chat.turns import Message, read_turns, template_variables
from pinfold.data.formats.fields import refuse_media
from pinfold.data.formats.records import RowRecord
from pinfold.data.sets.asking import QUESTIONS, read_asked
from pinfold.data.sets.pair_layouts import history_turns, system_turn
from pinfold.data.tokens.decoding import Decode
from pinfold.spec.errors import InputError, brief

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
    """The prompt's ids, if it has been encoded already."""
    decode: Decode | None = None
    """A benchmark's own way to decode what follows the prompt."""

    @property
    def shown(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(f"{turn['role']}: {turn['content']}" for turn in self.content)

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")


def prompt_of(given: object, where: str) -> Prompt:
    """Return the prompt for a text, a list of turns, or a row as a file would hold it."""
    row = given if isinstance(given, dict) else {"prompt": given}
    return read_prompt(RowRecord.of(row, where, split=""))


def read_prompt(record: RowRecord, column: str = "text") -> Prompt:
    """Return a row's prompt, from `column` if the source sets one, or else from the usual fields.

    `text` and `input` are tried last.
    """
    names = (*_FIELDS, "text", "input") if column == "text" else (column.lower(),)
    if not (name := record.named(names)):
        raise record.lacking(f"a prompt is in one of the fields {', '.join(names)}", "prompt")
    refuse_media(record)
    content, used = read_asked(record, name)
    if isinstance(content, dict):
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


def _limit(record: RowRecord) -> int | None:
    limit = record.fields.get("max_tokens")
    if limit in (None, ""):
        return None
    with contextlib.suppress(ValueError):
        if (number := float(str(limit))) >= 1 and number.is_integer():
            return int(number)
    raise record.error(f"'max_tokens' must be a whole number above 0, not {brief(limit)}.")
