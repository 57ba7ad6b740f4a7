"""Following each text of a chat through a template, which need not mark anything.

The chat is rendered a second time, with the first and last letter of each text swapped for
characters of their own. That moves nothing. So where one comes out is where its text is, and one
that does not come out is text that the template has lost.
"""

import bisect
import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pinfold.data.chat.template import Template
from pinfold.data.chat.turns import REASONING_FIELDS, Message
from pinfold.data.formats.fields import importance
from pinfold.spec.errors import InputError

MAX_TEXTS = 20_000
_MOST_PLAIN_TURNS = 200
_FIRST_MARK = 0x20000
"""Marks are rare ideographs: printable and caseless, so no filter changes their length."""
_MARKS = re.compile("[\U00020000-\U0002a6df]")
_TAG = re.compile(r"</?[^\s<>'\"]{1,40}>|\[/?[A-Z_]{2,40}\]|/\w*think\b")
_DESCRIBING = ("name", "description", "text", "content", "contents")
_LETTERS = (re.compile(r"\w"), re.compile(r"[^\s\"\\]"))


@dataclass(frozen=True)
class Origin:
    turn: int | None
    """The turn's number, or None for a template variable such as `tools`."""
    field: str


@dataclass(frozen=True)
class Span:
    """Where a turn's own text is, and how far what the template writes around it goes."""

    before: int
    start: int
    end: int
    after: int


@dataclass
class _Mark:
    origin: Origin
    head: str = ""
    tail: str = ""
    """`head` is the text before its first mark, and `tail` the text after its last mark."""


class Trace:
    def __init__(
        self, template: Template, text: str, turns: Sequence[Message], variables: Mapping[str, Any]
    ) -> None:
        """Trace the turns through the template. `text` is their ordinary rendering."""
        self._tags = _tags_in(template.text)
        self._marks: list[_Mark] = []
        self.text = text
        marked = [self._turn(number, turn) for number, turn in enumerate(turns)]
        shadow = template.render(marked, {k: self._variable(k, v) for k, v in variables.items()})
        if len(shadow) != len(self.text):
            raise InputError(
                f"the {template.label} rewrites this row's text, so its replies cannot be found. "
                "Set data.chat_template to one that keeps text as it is, or remove the row."
            )
        matches = [m for m in _MARKS.finditer(shadow) if m[0] != self.text[m.start()]]
        self._places = [match.start() for match in matches]
        firsts = {ord(match[0]) - _FIRST_MARK: match.start() for match in reversed(matches)}
        self.lost = list(
            dict.fromkeys(mark.origin for n, mark in enumerate(self._marks) if n not in firsts)
        )
        self._by_turn: dict[int | None, list[tuple[int, int]]] = {}
        for number, place in firsts.items():
            self._by_turn.setdefault(self._marks[number].origin.turn, []).append((place, number))

    def span(self, turn: int) -> Span | None:
        """Return where a turn lies in the rendered chat, or None if it has no text there."""
        if not (marks := self._by_turn.get(turn)):
            return None
        (start, first), (last_place, last) = min(marks), max(marks)
        earlier = bisect.bisect_left(self._places, start)
        later = bisect.bisect_right(self._places, last_place)
        before = self._places[earlier - 1] + 1 if earlier else 0
        after = self._places[later] if later < len(self._places) else len(self.text)
        head = [self._marks[first].head[::-1], self.text[before:start][::-1]]
        tail = [self._marks[last].tail, self.text[last_place + 1 : after]]
        shared = [len(os.path.commonprefix(texts)) for texts in (head, tail)]
        return Span(before, start - shared[0], last_place + 1 + shared[1], after)

    def _turn(self, number: int, turn: Message) -> Message:
        marked = dict(turn)
        for name, value in turn.items():
            origin = Origin(number, "reasoning" if name in REASONING_FIELDS else name)
            if name == "content":
                marked[name] = self._text(value, origin, turn["role"] == "assistant")
            elif name == "tool_calls":
                marked[name] = [self._call(call, origin) for call in value]
            elif name != "role" and (turn["role"], name) != ("tool", "name"):
                is_label = importance(name, value) == "label"
                marked[name] = value if is_label else self._texts(value, origin)
        return marked

    def _call(self, call: dict[str, Any], origin: Origin) -> dict[str, Any]:
        """Mark the texts of a tool call, except its id and type, which templates check."""
        if isinstance(call.get("function"), dict):
            return call | {"function": self._call(call["function"], origin)}
        marked = {k: v if k in ("id", "type") else self._texts(v, origin) for k, v in call.items()}
        if isinstance(
            arguments := marked.get("arguments"), dict
        ):  # Their values may all be numbers.
            marked["arguments"] = {
                self._text(key, origin): value for key, value in arguments.items()
            }
        return marked

    def _variable(self, name: str, value: Any) -> Any:
        """Mark the descriptive texts of `tools` or `documents`.

        A tool's parameters are left alone, since a template may look up their names and types.
        """
        if name not in ("tools", "documents") or not isinstance(value, list | dict):
            return value
        if isinstance(value, list):
            return [self._variable(name, item) for item in value]
        if isinstance(value.get("function"), dict):
            return value | {"function": self._variable(name, value["function"])}
        keys = [key for key in value if key in _DESCRIBING and isinstance(value[key], str)]
        return value | {key: self._text(value[key], Origin(None, name)) for key in keys}

    def _texts(self, value: object, origin: Origin) -> object:
        if isinstance(value, dict):
            return {k: v if k == "type" else self._texts(v, origin) for k, v in value.items()}
        if isinstance(value, list):
            return [self._texts(item, origin) for item in value]
        return self._text(value, origin) if isinstance(value, str) else value

    def _text(self, text: str, origin: Origin, may_reason: bool = False) -> str:
        """Swap the first and last letter of a text for marks.

        Each stretch between the tags that the template looks for counts as a separate text.
        """
        reasoning_ends = text.rfind("</think>") if may_reason else -1
        places, at = [], 0
        for tag in [*self._tags.finditer(text), None]:
            places += [at + place for place in _ends(text[at : tag and tag.start()])]
            at = tag.end() if tag else at
        if not places and text.strip() and reasoning_ends < 0:
            places = [len(text) - len(text.lstrip())]
        if len(self._marks) + len(places) > 2 * MAX_TEXTS:
            raise InputError(f"a transcript may have at most {MAX_TEXTS:,} texts. Split it.")
        parts, at = [], 0
        for place in places:
            parts += [text[at:place], chr(_FIRST_MARK + len(self._marks))]
            mark_origin = Origin(origin.turn, "reasoning") if place < reasoning_ends else origin
            self._marks.append(_Mark(mark_origin, head="" if at else text[:place]))
            at = place + 1
        if places:
            self._marks[-1].tail = text[at:]
        return "".join([*parts, text[at:]])


class PlainTrace(NamedTuple):
    """The positions of the turns of a chat whose texts came through the template unchanged."""

    edges: list[int]
    """The rendered chat is split at these offsets: 0, both ends of each turn's text, its length."""
    lost: tuple[Origin, ...] = ()

    def span(self, turn: int) -> Span:
        return Span(*self.edges[2 * turn : 2 * turn + 4])


class PlainChats:
    """A fast path that spares most chats their second rendering.

    It caches what the template writes between turns, for each sequence of roles.
    """

    def __init__(self, template: Template) -> None:
        self._template, self._tags = template, _tags_in(template.text)
        self._gaps = functools.lru_cache(256)(self._gaps_between)

    def trace(
        self, text: str, turns: Sequence[Message], variables: Mapping[str, Any]
    ) -> PlainTrace | None:
        """Return a trace if the rendered text is just the turns with the usual gaps, else None."""
        if variables or len(turns) > _MOST_PLAIN_TURNS:
            return None
        if not (gaps := self._gaps(tuple(turn["role"] for turn in turns))):
            return None
        pieces = [gaps[0]]
        for turn, gap in zip(turns, gaps[1:], strict=True):
            content = turn["content"]
            if len(turn) > 2 or not content or content.isspace() or self._tags.search(content):
                return None
            pieces += content, gap
        if "".join(pieces) != text:
            return None
        return PlainTrace([0, *itertools.accumulate(map(len, pieces))])

    def _gaps_between(self, roles: tuple[str, ...]) -> list[str] | None:
        marks = [chr(_FIRST_MARK + number) for number in range(len(roles))]
        turns = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
        try:
            text = self._template.render(turns)
        except InputError:
            return None
        return _MARKS.split(text) if _MARKS.findall(text) == marks else None


def _ends(text: str) -> list[int]:
    for letter in _LETTERS:
        if (first := letter.search(text)) and (last := letter.search(text[::-1])):
            return sorted({first.start(), len(text) - last.end()})
    return []


@functools.lru_cache(maxsize=8)
def _tags_in(template: str) -> re.Pattern[str]:
    tags = {"<think>", "</think>", *_TAG.findall(template)}
    return re.compile("|".join(map(re.escape, sorted(tags, key=lambda tag: (-len(tag), tag)))))
