"""lm-evaluation-harness, with every data set that it asks for going through us."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import datasets

from pinfold.store.documents import digest

OWN_TASKS, DATA = "tasks", "data"
"""Folders of a benchmark's output."""
Load = Callable[[str, str | None, dict[str, Any], Path], Any]
"""Takes `load_dataset`'s path, name and options, and the folder that keeps what they give."""


@contextlib.contextmanager
def loading_data_by(load: Load, benchmark: Path) -> Iterator[None]:
    def load_dataset(path: str, name: str | None = None, **options: Any) -> Any:
        key = digest(json.dumps([path, name, options], sort_keys=True, default=str))[:16]
        return load(path, name, options, benchmark / DATA / key)

    datasets.disable_progress_bars()
    datasets.disable_caching()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    # `evaluate` would download a metric's code, at no fixed revision.
    os.environ.update(HF_EVALUATE_OFFLINE="1", DISABLE_MULTIPROC="1")
    with mock.patch.object(datasets, "load_dataset", load_dataset):
        yield


def builtin_tasks() -> Path:
    import lm_eval.tasks

    return Path(lm_eval.tasks.__file__).resolve().parent
