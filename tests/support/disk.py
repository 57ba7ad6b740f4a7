"""Room for the tests that install whole environments."""

import contextlib
import shutil
import subprocess

import pytest


def require_room(folder, gb):
    free = shutil.disk_usage(folder).free / 1e9
    if free < gb:
        pytest.skip(f"not run: needs {gb} GB of disk, and has {free:.0f}. Try `uv cache clean`.")


@contextlib.contextmanager
def room(folder, gb):
    """`folder`, for tests that write this much, and removed after them.

    They are skipped if it does not fit: a full disk would also fail the tests that run beside them.
    """
    require_room(folder, gb)
    try:
        yield folder
    finally:
        # In the background: so many files can take minutes.
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.Popen(["rm", "-rf", folder], **quiet)
