"""Telling a process from a later one that got its id."""

import contextlib
from collections.abc import Mapping
from typing import Any

import psutil


def is_running(process: Mapping[str, Any], whatever_its_start: bool = False) -> bool:
    """Return whether the process with this `pid` and `started` time is still running."""
    with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
        current = psutil.Process(process["pid"])
        same = whatever_its_start or abs(current.create_time() - process["started"]) < 2
        return bool(same and current.status() != psutil.STATUS_ZOMBIE)
    return False
