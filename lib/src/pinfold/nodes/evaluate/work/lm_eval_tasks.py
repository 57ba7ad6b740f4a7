"""Patches that route lm-evaluation-harness's data sets and downloads through pinfold."""

import contextlib
import importlib
import json
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import datasets

from pinfold.spec.errors import InputError
from pinfold.store.documents import digest

OWN_TASKS, DATA, NLTK_DATA = "tasks", "data", "nltk_data"
"""The folders of a benchmark's output that hold its task files, data sets and NLTK tables."""
FILE_FORMATS = ("json", "csv", "parquet", "arrow", "text")
"""The formats that a task names in place of a data set when it reads files."""
Load = Callable[[str, str | None, dict[str, Any], Path], Any]
"""A function that takes `load_dataset`'s path, name and options, and the folder for that data."""


@contextlib.contextmanager
def loading_data_by(load: Load, benchmark: Path) -> Iterator[None]:
    """Have lm-evaluation-harness get its data sets from `load`, which must back them with files.

    That library calls a task's `process_docs` several times. Only the cache that `datasets` keeps
    beside such files makes a task that shuffles its choices, as GPQA does, shuffle them once.
    """

    def load_dataset(path: str, name: str | None = None, **options: Any) -> Any:
        key = digest(json.dumps([path, name, options], sort_keys=True, default=str))[:16]
        return load(path, name, options, benchmark / DATA / key)

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    # `evaluate` would download a metric's code, at no fixed revision.
    os.environ.update(HF_EVALUATE_OFFLINE="1", DISABLE_MULTIPROC="1")
    with mock.patch.object(datasets, "load_dataset", load_dataset):
        yield


@contextlib.contextmanager
def pinning_libraries(modules: list[str], benchmark: Path) -> Iterator[None]:
    """Keep the libraries that a task imports from reading other data, or drawing with no seed.

    They are imported by name, so that they are in the ids of only the tasks that use them.
    """
    with contextlib.ExitStack() as stack:
        if "nltk" in modules:
            nltk = importlib.import_module("nltk")
            stack.enter_context(mock.patch.object(nltk.data, "path", [str(benchmark / NLTK_DATA)]))
            stack.enter_context(mock.patch.object(nltk, "download", return_value=True))
        if "langdetect" in modules:  # IFEval uses it, and by default it is not seeded.
            factory = importlib.import_module("langdetect").DetectorFactory
            factory.seed = 0
        yield


@contextlib.contextmanager
def without_network(task: str) -> Iterator[None]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise InputError(
            f"{task} uses the network as it is scored, and what it fetched would be in no id. "
            "Put what it needs into its folder of tasks."
        )

    with mock.patch.object(socket, "getaddrinfo", refuse):
        yield


def builtin_tasks() -> Path:
    import lm_eval.tasks

    return Path(lm_eval.tasks.__file__).resolve().parent
