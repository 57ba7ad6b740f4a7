"""The function of a `Benchmark`, which loads a task once and keeps all the data that it reads."""

import functools
import importlib
import json
import os
import random
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import yaml
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

from pinfold.nodes.evaluate.spec import BENCHMARK_FILE, COMMIT, Benchmark
from pinfold.nodes.evaluate.work.benchmark_needs import needs_of, task_manager
from pinfold.nodes.evaluate.work.lm_eval_tasks import (
    FILE_FORMATS,
    NLTK_DATA,
    OWN_TASKS,
    builtin_tasks,
    loading_data_by,
    pinning_libraries,
)
from pinfold.spec.errors import InputError
from pinfold.spec.paths import has_revision
from pinfold.store.documents import write_document
from pinfold.store.location import Location


def fetch_benchmark(
    out: Path, settings: Benchmark, tasks: Path | None = None, nltk_data: Path | None = None
) -> dict[str, int]:
    manager = task_manager(settings.task, tasks)
    needs = needs_of(settings.task, manager, tasks)
    if nltk_data:
        shutil.copytree(nltk_data, out / NLTK_DATA)
    elif needs.nltk_data:
        _download_nltk_data(needs.nltk_data, out / NLTK_DATA, settings.name)
    # Seed as lm-evaluation-harness does, so that a task which shuffles gives the scored rows.
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    with tempfile.TemporaryDirectory(prefix="pinfold-") as cache:
        fetcher = _Fetcher(
            settings, tasks, functools.partial(datasets.load_dataset, cache_dir=cache)
        )
        with loading_data_by(fetcher.fetch, out), pinning_libraries(needs.imported, out):
            loaded, files = _load(settings.task, manager)
        fetcher.require_every_revision_used()
        counts = [len(task.eval_docs) for task in loaded.values()]
        with (out / "rows.jsonl").open("w", encoding="utf-8") as rows:
            for task in loaded.values():
                for row in task.eval_docs:
                    print(json.dumps(row, default=str), file=rows)
    if tasks:
        _keep_definitions(files, tasks.resolve(), out / OWN_TASKS)
    # Note which of lm-evaluation-harness's folders are used: reading all of them takes seconds.
    built_in = [f.relative_to(builtin_tasks()) for f in files if f.is_relative_to(builtin_tasks())]
    folders = sorted({file.parts[0] for file in built_in})
    described = {name: settings.get(name) for name in ("task", "shots", "chat")}
    described |= {"folders": folders, "modules": needs.imported}
    write_document(Location.parse(out) / BENCHMARK_FILE, described)
    return {"tasks": len(counts), "rows": sum(counts)}


def _download_nltk_data(names: list[str], folder: Path, owner: str) -> None:
    nltk = importlib.import_module("nltk")  # By name, so that it is in no other task's id.
    for name in names:
        try:
            nltk.download(name, str(folder), quiet=True, raise_on_error=True)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot download NLTK's {name}: {error}. Elsewhere, run `python -m "
                f"nltk.downloader -d FOLDER {name}`, and give {owner} the folder as its input "
                "nltk_data."
            ) from None


def _load(name: str, manager: Any) -> tuple[dict[str, Any], list[Path]]:
    """Return the tasks that a name stands for, and the files that define them."""
    loaded = manager.load([name])
    entries = filter(None, map(manager.task_index.get, [*loaded["tasks"], *loaded["groups"]]))
    return loaded["tasks"], [entry.yaml_path for entry in entries if entry.yaml_path]


def _keep_definitions(files: list[Path], user_folder: Path, kept: Path) -> None:
    """Copy only the files that these tasks need, so that editing other tasks rescores nothing."""
    waiting = list(files)
    while waiting:
        file = Path(os.path.normpath(waiting.pop()))
        if (
            not file.is_relative_to(user_folder)
            or (copy := kept / file.relative_to(user_folder)).exists()
        ):
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content := file.read_bytes())
        if file.suffix != ".py":
            included = yaml.load(content, yaml.BaseLoader).get("include", [])
            waiting += map(
                file.parent.joinpath, [included] if isinstance(included, str) else included
            )
            waiting += user_folder.rglob("*.py") if b"!function" in content else ()


class _Fetcher:
    def __init__(self, settings: Benchmark, own: Path | None, load: Callable[..., Any]) -> None:
        self._from_hub: set[str] = set()
        self._settings, self._own, self._load = settings, own, load

    def fetch(self, path: str, name: str | None, options: dict[str, Any], kept: Path) -> Any:
        if path in FILE_FORMATS:
            options = options | {"data_files": self._files(options.get("data_files"))}
        elif self._own and (self._own / path).is_dir():
            path = self._files(path)
        elif not COMMIT.fullmatch(str(options.get("revision"))):
            revision = self._settings.revision_of(path)
            if not revision or (self._settings.revision and self._from_hub - {path}):
                raise InputError(
                    f"{self._settings.task} reads {path} from the hub at no fixed commit. Add "
                    f'"{path}@COMMIT" to the revisions of {self._settings.name}.'
                )
            self._from_hub.add(path)
            options = options | {"revision": revision}
        data_set = self._load(path, name, **options)
        for split, rows in data_set.items() if isinstance(data_set, dict) else [("", data_set)]:
            kept.mkdir(parents=True, exist_ok=True)
            rows.to_parquet(kept / f"split-{split}")
        return data_set

    def require_every_revision_used(self) -> None:
        settings = self._settings
        if settings.revision and not self._from_hub:
            raise InputError(
                f"The revision of {settings.name} applies to none of its data. Unset it."
            )
        for named in settings.revisions or ():
            if named.partition("@")[0] not in self._from_hub:
                raise InputError(f"{settings.task} does not read {named}. Remove that revision.")

    def _files(self, named: Any) -> Any:
        if isinstance(named, dict):
            return {split: self._files(files) for split, files in named.items()}
        if isinstance(named, list):
            return list(map(self._files, named))
        if isinstance(named, str) and has_revision(named):
            return named
        is_inside = isinstance(named, str) and not named.startswith("/") and ".." not in named
        if not (self._own and is_inside and any(self._own.glob(named))):
            raise InputError(
                f"{self._settings.task} reads {named}, which is not in its folder of tasks, and so "
                "would not be in its id. Put the file there, and name it relative to that folder."
            )
        return str(self._own / named)
