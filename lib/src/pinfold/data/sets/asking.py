"""What a row of any kind of set asks, with the passage or the input that goes with it."""

from collections.abc import Iterable
from typing import Any

from pinfold.data.formats.fields import squeezed
from pinfold.data.formats.records import RowRecord
from pinfold.data.formats.set_rows import PASSAGES, ROLE_KEYS

QUESTIONS = ("question", "instruction", "query", "problem", "turns")
"""The question fields that a passage may go with. A `prompt` field is taken to be complete."""


def asking_field(record: RowRecord, names: Iterable[str]) -> str | None:
    """Return the first of these fields that a row has. A `turns` that is no list is a count."""
    has_turns = isinstance(record.fields.get("turns"), list)
    return record.named(name for name in names if name != "turns" or has_turns)


def read_asked(
    record: RowRecord, name: str, passages: tuple[str, ...] = PASSAGES
) -> tuple[Any, list[str]]:
    """Return the text or the turns in a row's field, and all the fields that they come from."""
    value, used = record.fields[name], [name]
    if name == "turns" and isinstance(value, list) and value and not has_roles(value):
        # MT-Bench lists a user's messages. The later ones follow a reply that is not written yet.
        value = value[0].get("content", value[0]) if isinstance(value[0], dict) else value[0]
    if isinstance(value, list | dict):
        return value, used
    text = record.text(value, "the prompt")
    if name != "input" and (more := record.fields.get("input")) and more != value:  # As in Alpaca.
        text += "\n\n" + record.text(more, "'input'")
        used.append("input")
    for field in passages if name in (*QUESTIONS, "input") else ():
        if not isinstance(passage := record.fields.get(field), str):
            continue
        used.append(field)
        if squeezed(passage) not in squeezed(text):
            # Dolly's context follows its instruction, as Alpaca's input does.
            text = f"{text}\n\n{passage}" if name == "instruction" else f"{passage}\n{text}"
    return text, used


def has_roles(turns: list[Any]) -> bool:
    keys = {key.lower() for turn in turns if isinstance(turn, dict) for key in turn}
    return not keys.isdisjoint(ROLE_KEYS)
