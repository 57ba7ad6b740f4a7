"""The names under which the files of a lab package count in an id, on every platform alike."""

import re

_EXTENSION = re.compile(r"\.(cpython-[^./]+|abi3)\.so$")
EXTENSION_SUFFIX = ".extension"


def name_in_id(path: str) -> str:
    """Return a wheel's path without what names the platform, as `labkit/_fast.extension`."""
    return _EXTENSION.sub(EXTENSION_SUFFIX, path).replace(".dylib", ".so")
