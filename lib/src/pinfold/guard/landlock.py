"""Linux's Landlock, with which the kernel also stops native code and child processes.

The constants are those of `linux/landlock.h`.
"""

import contextlib
import ctypes
import functools
import os
import stat
import struct
import sys
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _RULE_PATH_BENEATH = 1
_SET_NO_NEW_PRIVILEGES = 38
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_CHANGE_FOLDER = (1 << 14) - (1 << 4)
"""The rights to make, remove and move entries of every type."""
_CONNECT_TCP = 2
_READ = _READ_FILE | _READ_FOLDER
_WRITE = _WRITE_FILE | _TRUNCATE | _CHANGE_FOLDER
_FOR_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_MOVES_FILES, _STOPS_TRUNCATION, _CLOSES_NETWORK = 2, 3, 4
"""The Landlock versions that added these features. In version 1, no file could change folder."""
_LIBC = ctypes.CDLL(None, use_errno=True)


def _call(number: int, *arguments: int | bytes | None) -> int:
    wide = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = _LIBC.syscall(ctypes.c_long(number), *wide)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@functools.cache
def version() -> int:
    """Return the kernel's version of Landlock, or 0 if it has none or a container forbids it."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return _call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    return 0


def stops_all_writes() -> bool:
    return version() >= _STOPS_TRUNCATION


def confine(
    readable: Iterable[str],
    copies: Iterable[str],
    writable: Iterable[str],
    executable: Iterable[str] | None,
    closes_network: bool,
) -> list[str]:
    """Confine this thread, and the threads and processes that it starts. Return what is enforced.

    With `executable` None, any program that can be read can be run. `copies` may be read, and
    also truncated: every open looks up that right as far as the root unless it is granted, which
    doubles Landlock's cost.
    """
    if version() < _MOVES_FILES:
        return []
    files = _READ | (_WRITE if stops_all_writes() else _WRITE & ~_TRUNCATE)
    files |= 0 if executable is None else _EXECUTE
    closes_network = closes_network and version() >= _CLOSES_NETWORK
    handled = struct.pack("=QQ", files, _CONNECT_TCP if closes_network else 0)
    ruleset = _call(_CREATE_RULESET, handled, len(handled), 0)
    try:
        rights = ((readable, _READ), (writable, _READ | _WRITE), (executable, _READ | _EXECUTE))
        for paths, allowed in (*rights, (copies, _READ | _TRUNCATE)):
            for path in set(paths or ()):
                _allow(ruleset, path, allowed & files)
        _LIBC.prctl(_SET_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        _call(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)
    enforced = {"files": True, "programs": executable is not None, "network": closes_network}
    return [name for name, is_enforced in enforced.items() if is_enforced]


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:  # This machine lacks the path.
        return
    try:
        rights &= -1 if stat.S_ISDIR(os.fstat(descriptor).st_mode) else _FOR_A_FILE
        _call(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)
