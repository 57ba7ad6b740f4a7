"""Making users' text safe to print on a terminal."""

import re

_OBEYED = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
"""Control characters but for tab and newline, and those that reorder text."""


def escape_controls(text: str) -> str:
    """Spell out, as in `\\x1b`, each character that a terminal would obey and not show."""
    return _OBEYED.sub(lambda match: repr(match[0])[1:-1], text)
