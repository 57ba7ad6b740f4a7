"""The rows of a set of questions, prompts, chats or pairs, whatever file they were published in.

Scoring, examples, sampling, training and decontamination all read their sets through here.
"""

import ast
import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping

from pinfold.data.formats.readers import Row, read_rows
from pinfold.data.sources.parts import Part
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.sources import Source

_MAIN_FIELDS = (
    *("chosen", "messages", "conversations", "instruction", "prompt"),
    *("question", "query", "ctx", "problem", "turns"),
)
"""Fields of which a row usually has one. They also tell a CSV's header from its title."""
_LISTS = ("choices", "options", "endings", "tools", "history", "turns")
_WRAPPERS = ("instances", "examples", "data", "questions", "rows")
_OF_ONE_ROW = ("text", "input", "output", "completion", "response", "answer", "target")
"""An object with one of these fields is a row itself, whatever it lists."""
PASSAGES = ("passage", "context", "article", "story", "paragraph", "body")
"""A field with one of these names holds the text that a question is about."""
_OF_ALL_ROWS = (*PASSAGES, "system")
"""When an object wraps a list of rows, its fields with these names are copied into every row."""
ROLE_KEYS = ("role", "from", "speaker")
"""A turn of a chat names its speaker under one of these keys."""
_TEXTS = re.compile(r"""\s*\[\s*["']""")
_OBJECTS = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""")


def set_rows(part: Part, source: Source, has_plain_text: bool = False) -> Iterator[tuple[int, Row]]:
    """Yield each row with the line that it starts on, and with the source's `fields` filled in.

    Unless `has_plain_text`, a text file is taken for JSON lines, since text has no fields.
    """
    if part.file.format == "text" and not has_plain_text:
        part = dataclasses.replace(part, file=dataclasses.replace(part.file, format="jsonl"))
    renamed = {name: joined.split("+") for name, joined in (source.fields or {}).items()}
    header = [
        *_MAIN_FIELDS,
        *(column.strip().lower() for names in renamed.values() for column in names),
    ]
    if has_plain_text:
        header.append(source.column.lower())
    ignored = source.ignored
    for line, row in read_rows(part, source, header):
        try:
            if part.file.format in ("parquet", "arrow"):
                row = {name: _as_written(value) for name, value in row.items()}
            elif part.file.format in ("csv", "tsv"):
                row = _with_lists(row, ignored)
            rows = [
                _renamed(inner, renamed) if renamed else inner for inner in _unwrapped(row, ignored)
            ]
        except InputError as error:
            raise InputError(f"{part.place(line)}: {error}") from None
        yield from ((line, inner) for inner in rows)


def _unwrapped(row: Row, ignored: frozenset[str]) -> list[Row]:
    """Return the rows that one object lists, as in BIG-bench and Self-Instruct, or else itself."""
    lists = [name for name in _WRAPPERS if name not in ignored and _are_rows(row.get(name))]
    if not lists:
        return [row]
    if lists[0] == "instances" and "instruction" in row and "output" not in row:
        shared = {name: value for name, value in row.items() if name != "instances"}
    elif any(name.lower() in (*_MAIN_FIELDS, *_OF_ONE_ROW) for name in row):
        return [row]
    else:
        shared = {name: value for name, value in row.items() if name.lower() in _OF_ALL_ROWS}
        shared |= {"passage": row["task_prefix"]} if row.get("task_prefix") else {}
    return [shared | inner for inner in row[lists[0]]]


def _are_rows(value: object) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(row, dict) and row.keys().isdisjoint(ROLE_KEYS) for row in value)


def _renamed(row: Row, renamed: Mapping[str, list[str]]) -> Row:
    keys = {key.strip().lower(): key for key in row}
    taken: Row = {}
    used = set()
    for name, columns in renamed.items():
        for wanted in columns:
            if wanted.strip().lower() not in keys:
                raise InputError(
                    f"fields.{name} names {brief(wanted)}, which this row lacks. "
                    + list_choices(wanted, list(row)[:20])
                )
        used |= {name, *(wanted.strip().lower() for wanted in columns)}
        values = [row[keys[wanted.strip().lower()]] for wanted in columns]
        if len(values) == 1:
            taken[name] = values[0]
        elif name in (*_LISTS, "answers"):
            taken[name] = values
        elif all(isinstance(value, str | None) for value in values):
            taken[name] = "\n".join(filter(None, values))
        else:
            raise InputError(
                f"fields.{name} joins {' and '.join(columns)}, which must all be text."
            )
    return {key: value for key, value in row.items() if key.strip().lower() not in used} | taken


def _as_written(value: object) -> object:
    """Return a value without the null keys of its objects.

    Parquet gives each object in a column the keys of all the others, as nulls.
    """
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in value.items() if item is not None}
    return list(map(_as_written, value)) if isinstance(value, list) else value


def _with_lists(row: Row, ignored: frozenset[str]) -> Row:
    """Parse the cells of a CSV row that hold turns or choices. Any other cell stays text.

    Such a cell may be JSON, or a list as pandas prints it.
    """
    parsed: Row = {}
    for name, cell in row.items():
        is_list = name.lower() in _LISTS
        if name.startswith("Unnamed: ") and cell.isdecimal():
            continue
        # An answer such as `[0, 1)` is no list.
        opens_a_list = _TEXTS.match(cell) if name.lower() == "answers" else _OBJECTS.match(cell)
        if name.lower() in ignored:
            parsed[name] = cell
        elif opens_a_list or (is_list and cell.lstrip().startswith(("[", "{"))):
            parsed[name] = _literal(cell.strip(), name)
        else:
            parsed[name] = cell or (None if is_list else cell)
    return parsed


def _literal(cell: str, name: str) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        # NumPy prints a list with no commas, and Python would join its texts into one.
        if repr(value := ast.literal_eval(cell)) == cell:
            return value
    raise InputError(
        f"{brief(name)} looks like a list, and is not JSON. Save the file as JSON lines."
    )
