"""Secrets are passed by name. Their values stay in the environment, and out of all that is kept."""

import os
import re
from collections.abc import Iterable

from pinfold.spec.errors import InputError

SECRET_NAME = (
    r"(?:(?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!mask_)(?<!per_)(?<!stop_)token"
    r"|secret|password|passwd|(?:api|access|private)_?key|(?-i:_KEY))(?:_(?:key|id|read|write))?"
)
"""A case-insensitive pattern for the end of a secret's name. It excludes `eos_token` and such."""
_SECRET_NAME = re.compile(f"{SECRET_NAME}$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/@:\s]*:([^/@\s]+)@")
_SHORTEST = 8
"""The length of the shortest secret. A shorter value, such as `true`, would match by chance."""


def password_in(value: str) -> str | None:
    """Return the password of a URL such as `postgres://me:PASSWORD@host`."""
    match = _URL_PASSWORD.search(value)
    return match and match[1]


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def holds_secret(name: str) -> bool:
    """Return whether a variable's name marks it as a secret. `SORT_KEY=length` is not one."""
    if not is_secret_name(name):
        return False
    is_word = re.fullmatch("[a-z_]{1,20}", os.environ.get(name, ""))
    return not is_word or is_secret_name(name.lower())


def secret_values(named: Iterable[str] = ()) -> dict[str, str]:
    """Return the variables that a profile names or whose names say so, and passwords in URLs."""
    names = {*named, *filter(holds_secret, os.environ)}
    values = {name: password_in(value) or "" for name, value in os.environ.items()}
    values |= {name: os.environ.get(name, "") for name in sorted(names)}
    return {name: value for name, value in values.items() if len(value) >= _SHORTEST}


def redact(text: str, secrets: dict[str, str]) -> str:
    for name, value in secrets.items():
        # Replace line by line: a log is filtered one line at a time, and a key file has many lines.
        for line in value.splitlines():
            text = text.replace(line, f"${name}") if len(line) >= _SHORTEST else text
    return text


def without_words(secrets: dict[str, str]) -> dict[str, str]:
    """Return the secrets without plain words like `postgres`, which a corpus may hold by chance."""
    return {
        name: value for name, value in secrets.items() if not value.isalpha() or len(value) > 20
    }


def refuse_secrets(content: bytes, where: object, secrets: dict[str, str]) -> None:
    for name, value in secrets.items():
        if os.fsencode(value) in content:
            raise InputError(
                f"{where} holds the value of {name}, and would be stored with it. Remove the "
                "value, and read the variable from the environment."
            )
