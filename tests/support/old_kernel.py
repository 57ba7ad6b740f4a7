"""Hides Landlock from this process and all that it starts, as an older kernel would."""

import ctypes
import errno
import struct

_LANDLOCK_CREATE_RULESET = 444
_FILTER = [
    (0x20, 0, 0, 0),  # Load the system call's number.
    (0x15, 0, 1, _LANDLOCK_CREATE_RULESET),  # If it is this one,
    (0x06, 0, 0, 0x50000 | errno.ENOSYS),  # fail it,
    (0x06, 0, 0, 0x7FFF0000),  # and else allow it.
]
_code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in _FILTER))
_program = struct.pack("HP", len(_FILTER), ctypes.addressof(_code))
_prctl, _word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert _prctl(38, *map(_word, (1, 0, 0, 0))) == 0  # PR_SET_NO_NEW_PRIVS
assert _prctl(22, _word(2), _program) == 0  # PR_SET_SECCOMP, with a filter
