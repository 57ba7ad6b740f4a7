"""Telling a model's reasoning from the reply that follows it."""

import re
from collections.abc import Collection
from typing import NamedTuple

_TAGS = {"<think>": "</think>", "<thinking>": "</thinking>", "[THINK]": "[/THINK]"}
OPENING_TAGS, CLOSING_TAGS = tuple(_TAGS), tuple(_TAGS.values())
_CLOSING = re.compile("|".join(map(re.escape, CLOSING_TAGS)))


class Written(NamedTuple):
    """A model's text, up to the first stop string that counts."""

    text: str
    reply: str
    """This is the text after any reasoning. It is empty until the reasoning has ended."""
    has_stop: bool
    is_reasoning: bool
    """The text ends inside reasoning."""


def opens_reasoning(prompt: str) -> bool:
    """Whether a prompt ends in an opening tag, as the templates of reasoning models write it."""
    return prompt.rstrip().endswith(OPENING_TAGS)


def cut_at_stop(text: str, stops: Collection[str], starts_in_reasoning: bool = False) -> Written:
    """Cut a text at the first stop string in its reply.

    A stop string that holds a reasoning tag is meant for the reasoning, and counts anywhere.
    """
    is_open = starts_in_reasoning or text.lstrip().startswith(OPENING_TAGS)
    closing = _CLOSING.search(text)
    if closing:
        reply_start = len(text) - len(text[closing.end() :].lstrip())
    else:
        reply_start = len(text) if is_open else 0
    # With no opening tag, nothing showed that the text was reasoning while it was written.
    stops_from = reply_start if is_open else 0
    places = (text.find(stop, 0 if holds_a_tag(stop) else stops_from) for stop in stops)
    end = min((place for place in places if place >= 0), default=None)
    if not is_open and end is not None and end < reply_start:
        reply_start = 0
    return Written(text[:end], text[reply_start:end], end is not None, is_open and not closing)


def holds_a_tag(text: str) -> bool:
    return any(tag in text for tag in (*OPENING_TAGS, *CLOSING_TAGS))
