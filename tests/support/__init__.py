"""What tests share."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def flip(file):
    """One bit in the middle, with the size and the time kept, as a failing disk would."""
    content, stat = bytearray(file.read_bytes()), file.stat()
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
