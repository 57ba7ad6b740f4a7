"""Telling a model's reasoning from the reply that follows it."""

import re
from collections.abc import Collection
from typing import NamedTuple

REASONING_DID_NOT_END = "the model's reasoning did not end, so there is no reply"
"""The note on a generation that was cut off while the model was still reasoning."""
_TAGS = {"<think>": "</think>", "<thinking>": "</thinking>", "[THINK]": "[/THINK]"}
CLOSING_TAGS = tuple(_TAGS.values())
_ANY_TAG = re.compile("|".join(map(re.escape, [*_TAGS, *CLOSING_TAGS])))


class Written(NamedTuple):
    """A model's text, up to the first stop string that counts."""

    text: str
    reply: str
    """The text after any reasoning, which is empty until the reasoning has ended."""
    has_stop: bool
    is_reasoning: bool
    """Whether the text ends inside reasoning."""


def awaited_tag(prompt: str) -> str | None:
    """Return the closing tag of reasoning that a prompt has opened, as some templates do.

    The opening tag must end the prompt or a line. Elsewhere the prompt only speaks of it.
    """
    for opening, closing in _TAGS.items():
        _, opened, rest = prompt.rpartition(opening)
        if opened and closing not in rest and (not rest.strip() or rest.startswith("\n")):
            return closing
    return None


def cut_at_stop(text: str, stops: Collection[str], awaited: str | None = None) -> Written:
    """Cut a text at the first stop string in its reply. `awaited` is its prompt's closing tag.

    A stop string that holds a reasoning tag is meant for the reasoning, and counts anywhere.
    """
    awaited = awaited or next((_TAGS[tag] for tag in _TAGS if text.lstrip().startswith(tag)), None)
    _, closed, after = text.partition(awaited) if awaited else ("", "", text)
    reply_start = len(text) - len(after.lstrip()) if awaited else 0
    places = (text.find(stop, 0 if holds_a_tag(stop) else reply_start) for stop in stops)
    end = min((place for place in places if place >= 0), default=None)
    reply = text[reply_start:end]
    # A model may close reasoning that nothing opened, which shows only afterwards.
    if not awaited and (tag := _ANY_TAG.search(reply)) and tag[0] in CLOSING_TAGS:
        reply = reply[tag.end() :].lstrip()
    return Written(text[:end], reply, end is not None, bool(awaited) and not closed)


def holds_a_tag(text: str) -> bool:
    return bool(_ANY_TAG.search(text))
