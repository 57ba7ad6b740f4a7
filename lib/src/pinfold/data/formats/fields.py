"""Telling a row's labels from the fields that change what it means."""

import re
from collections.abc import Collection, Iterator
from typing import Literal

from pinfold.data.formats.records import RowRecord
from pinfold.data.formats.set_rows import ROLE_KEYS

Importance = Literal["label", "unknown", "meaning"]
"""How much an unread field matters: a label is ignored, unknown is noted, meaning is refused."""
# fmt: off
_LABELS = {
    "id", "ids", "uid", "uuid", "hash", "index", "idx", "ind", "key", "score", "scores", "rating",
    "ratings", "rank", "reward", "margin", "label", "labels", "tag", "tags", "type", "kind",
    "category", "subject", "topic", "domain", "task", "level", "difficulty", "source", "src",
    "origin", "dataset", "subset", "split", "model", "models", "generator", "annotator", "author",
    "lang", "language", "license", "licence", "url", "date", "time", "timestamp", "at", "version",
    "status", "order", "name", "created", "updated", "has", "is",
}
_COMMENTS = {
    "meta", "metadata", "info", "note", "notes", "comment", "comments", "explanation", "rationale",
    "justification", "critique", "feedback", "solution", "original", "raw", "labelling",
    "labeling", "judge", "generations", "completions", "annotations", "reason", "generated",
    "generation", "responses", "cot", "other", "equation", "phrases",
}
"""Words that name a field as commentary on the row, however long its text is."""
_ANSWERS = {"chosen", "rejected", "response", "answer", "output", "choice", "option", "ending"}
_MEANINGS = {
    "system", "prompt", "question", "instruction", "instructions", "query", "input", "history",
    "messages", "conversations", "conversation", "context", "ctx", "passage", "article", "story",
    "document", "documents", "paragraph", "premise", "hint", "prefix", "tools", "functions",
    "reasoning", "thinking", "chosen", "rejected", "choices", "options", "endings", "content",
    "text", "value", "call", "calls",
}
# fmt: on
_MEDIA = re.compile(r"(image|img|picture|photo|audio|video|pixel|attachment)s?")
_NO_TEXT_KEYS = (*ROLE_KEYS, "type")
_LABEL_WORDS, _LABEL_CHARACTERS = 5, 200
_SENTENCE_END = re.compile(r"[.?!\u3002]\s*$")


def importance(name: str, value: object) -> Importance:
    words, texts = re.findall("[a-z]+", name) or [""], list(texts_in(value))
    if isinstance(value, int | float) or not (value.strip() if isinstance(value, str) else value):
        return "label"
    is_short = all(map(_is_short, texts))
    if _COMMENTS.intersection(words):
        return "label" if {*words} <= _COMMENTS | _LABELS else "unknown"
    if words[-1] in _MEANINGS:
        return "meaning"
    if _LABELS.intersection(words) and name != "name":  # A bare `name` may say who speaks.
        return "label" if is_short else "unknown"
    return "unknown" if is_short else "meaning"


def unread_fields(
    record: RowRecord,
    used: Collection[str],
    asked: object,
    answers: object,
    how: str,
    has_notes: bool = False,
) -> list[str]:
    """Return a note on each unread unknown field. Raise if a field with meaning goes unread.

    A field that only repeats the row's question or answers is fine. `how` tells the user where to
    put the text. In a layout that `has_notes`, only a field named like `context` has meaning.
    """
    refuse_media(record)
    unread: dict[str, list[str]] = {"unknown": [], "meaning": []}
    for name, value in record.fields.items():
        if name in used or (kind := importance(name, value)) == "label":
            continue
        if has_notes and name not in _MEANINGS:
            kind = "unknown"
        is_an_answer = _ANSWERS.intersection(re.findall("[a-z]+", name))
        used_text = squeezed(answers if is_an_answer else asked)
        if not (texts := list(texts_in(value))) or any(squeezed(t) not in used_text for t in texts):
            unread[kind].append(name)
    if unread["meaning"]:
        raise record.lost(unread["meaning"], how)
    fix = f"{how.lower()}, or name it in {record.ignore_setting}"
    return [f"the field {name!r} is not used ({fix})" for name in unread["unknown"]]


def texts_in(value: object) -> Iterator[str]:
    """Yield the texts in a value at any depth, except blank ones, roles and types."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str) and item.strip():
            yield item
        elif isinstance(item, dict):
            waiting += reversed([v for key, v in item.items() if key.lower() not in _NO_TEXT_KEYS])
        elif isinstance(item, list | tuple):
            waiting += reversed(item)


def refuse_media(record: RowRecord) -> None:
    for name, value in record.fields.items():
        words = re.findall("[a-z]+", name)
        is_media = any(map(_MEDIA.fullmatch, words)) and words[-1] not in ("id", "ids")
        if is_media and value and not isinstance(value, int | float) and words[0] != "has":
            raise record.lost(name, "pinfold trains on text alone. Remove the row")


def squeezed(value: object) -> str:
    """Return all the text in a value, without whitespace and case-folded, for comparisons."""
    return "".join("".join(texts_in(value)).casefold().split())


def _is_short(text: str) -> bool:
    """Return whether a text is short like a label, and is not a sentence."""
    words = len(text.split())
    is_sentence = _SENTENCE_END.search(text) and (words > 1 or not text.isascii())
    return words <= _LABEL_WORDS and len(text) <= _LABEL_CHARACTERS and not is_sentence
