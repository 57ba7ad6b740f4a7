"""Telling a process from a later one that got its id."""

import contextlib
from collections.abc import Mapping
from typing import Any

import psutil


def is_running(process: Mapping[str, Any], whatever_its_start: bool = False) -> bool:
    """`process` has the `pid` and the time at which it `started`."""
    with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
        found = psutil.Process(process["pid"])
        same = whatever_its_start or abs(found.create_time() - process["started"]) < 2
        return bool(same and found.status() != psutil.STATUS_ZOMBIE)
    return False
