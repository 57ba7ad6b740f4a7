"""Telling a row's labels from the fields that change what it means."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Literal

from pinfold.data.records import Record

Importance = Literal["label", "unknown", "meaning"]
"""A label may go unread, an unknown word is counted, and what has meaning must be used."""
# fmt: off
_LABELS = {
    "id", "ids", "uid", "uuid", "hash", "index", "idx", "ind", "key", "score", "scores", "rating",
    "ratings", "rank", "reward", "margin", "label", "labels", "tag", "tags", "type", "kind",
    "category", "subject", "topic", "domain", "task", "level", "difficulty", "source", "src",
    "origin", "dataset", "subset", "split", "model", "models", "generator", "annotator", "author",
    "lang", "language", "license", "licence", "url", "date", "time", "timestamp", "at", "version",
    "status", "order",
}
_COMMENTS = {
    "meta", "metadata", "info", "note", "notes", "comment", "comments", "explanation", "rationale",
    "justification", "critique", "feedback", "solution", "original", "raw", "labelling",
    "labeling", "judge", "generations", "completions", "annotations",
}
"""About the row, at any length."""
_MEANINGS = {
    "system", "prompt", "question", "instruction", "instructions", "query", "input", "history",
    "messages", "conversations", "conversation", "context", "ctx", "passage", "article", "story",
    "document", "documents", "paragraph", "premise", "hint", "prefix", "tools", "functions",
    "reasoning", "thinking", "chosen", "rejected", "choices", "options", "endings", "content",
    "text", "value", "call", "calls",
}
# fmt: on
_MEDIA = re.compile(r"(image|img|picture|photo|audio|video|pixel|attachment)s?")
_ROLE_KEYS = ("role", "from", "type")
_LONGEST_LABEL, _LONGEST_WORD = 200, 64


def importance(name: str, value: object) -> Importance:
    words, texts = re.findall("[a-z]+", name) or [""], list(texts_in(value))
    if not texts or _COMMENTS.intersection(words):
        return "label"
    if words[-1] in _LABELS and max(map(len, texts)) <= _LONGEST_LABEL:
        return "label"
    is_word = all(t.isascii() and len(t) <= _LONGEST_WORD and len(t.split()) == 1 for t in texts)
    return "unknown" if is_word and words[-1] not in _MEANINGS else "meaning"


def unread_fields(
    record: Record, used: Collection[str], said: Callable[[], str], how: str
) -> list[str]:
    """Refuses a field with meaning, unless the row only repeats there what it has `said`.

    Returns a note on each unknown one. `how` says where its text would be read.
    """
    refuse_media(record)
    notes = []
    for name, value in record.fields.items():
        if name in used or (kind := importance(name, value)) == "label":
            continue
        whole = _squeezed(said())
        if all(_squeezed(text) in whole for text in texts_in(value)):
            continue
        if kind == "meaning":
            raise record.lost(name, how)
        notes.append(f"the field {name!r} is not used")
    return notes


def texts_in(value: object) -> Iterator[str]:
    """At any depth, but for blank ones and the roles of turns."""
    waiting = [value]
    while waiting:
        one = waiting.pop()
        if isinstance(one, str) and one.strip():
            yield one
        elif isinstance(one, dict):
            waiting += reversed([v for key, v in one.items() if key.lower() not in _ROLE_KEYS])
        elif isinstance(one, list | tuple):
            waiting += reversed(one)


def refuse_media(record: Record) -> None:
    for name, value in record.fields.items():
        words = re.findall("[a-z]+", name)
        is_media = any(map(_MEDIA.fullmatch, words)) and words[-1] not in ("id", "ids")
        if is_media and value and not isinstance(value, int | float):
            raise record.lost(name, "pinfold trains on text alone. Remove the row")


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())
