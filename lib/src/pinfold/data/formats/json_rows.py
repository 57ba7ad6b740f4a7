"""JSON values one after another, or inside a list, however they are spread over lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO

from pinfold.data.formats import streams
from pinfold.data.sources.parts import Part
from pinfold.spec.errors import InputError, brief

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_CHUNK_CHARACTERS = 2**16


def json_rows(text: IO[str], part: Part, checks_names: bool) -> Iterator[tuple[int, object]]:
    """Yield each value with the line that it starts on.

    With `checks_names`, an object that has a field twice is refused.
    """
    decoder = json.JSONDecoder(object_pairs_hook=_with_each_name_once if checks_names else None)
    buffer, at, line, in_list = "", 0, 1, False
    while True:
        gap = _BETWEEN_ROWS.match(buffer, at)
        start = gap.end() if gap else at
        line, at = line + buffer.count("\n", at, start), start
        if buffer.startswith("]" if in_list else "[", at):
            at, in_list = at + 1, not in_list
            continue
        try:
            value, end = decoder.raw_decode(buffer, at)
        except RecursionError:
            raise InputError(
                f"{part.place(line)}: this row is nested too deeply. Flatten it."
            ) from None
        except KeyError as error:
            twice = f"the field {brief(error.args[0])} is there twice. Keep one."
            raise InputError(f"{part.place(line)}: {twice}") from None
        except ValueError as error:
            unread = len(buffer) - at
            fits = unread <= streams.MAX_DOCUMENT_CHARACTERS
            if more := fits and text.read(max(_CHUNK_CHARACTERS, unread)):
                buffer, at = buffer[at:] + more, 0
                streams.check_text(buffer, part, line)
                continue
            if not unread and not in_list:
                return
            raise _broken(error, buffer[at:], at, part, line) from None
        yield line, value
        # Far quicker than counting, and most rows are on one line.
        line += buffer.count("\n", at, end) if buffer.find("\n", at, end) >= 0 else 0
        at = end


def _with_each_name_once(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(fields := dict(pairs)) < len(pairs):
        raise KeyError(Counter(name for name, _ in pairs).most_common(1)[0][0])
    return fields


def _broken(error: ValueError, rest: str, at: int, part: Part, line: int) -> InputError:
    """Return the error for a row that does not parse.

    `rest` is the text from the row's start, which is at `at` and on `line`.
    """
    inside = max(0, getattr(error, "pos", at) - at)
    why, most = getattr(error, "msg", str(error)), streams.MAX_DOCUMENT_CHARACTERS
    is_cut = why.startswith("Unterminated") or inside >= len(rest) - 10
    if is_cut and len(rest) > most:
        return InputError(f"{part.place(line)}: a row may have at most {most:,} characters.")
    below = rest.count("\n", 0, inside)
    later = (
        f" on line {part.place(line + below).rpartition(':')[2]}" if below and not is_cut else ""
    )
    return InputError(
        f"{part.place(line)}: this is not a whole JSON row ({why}{later}). Fix or remove it."
    )
