"""A `Benchmark`'s function: it loads a task once, and keeps all the data that this took."""

import functools
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import yaml

from pinfold.spec.errors import InputError, brief, close_choice
from pinfold.spec.evaluation import BENCHMARK_FILE, COMMIT, Benchmark
from pinfold.spec.paths import has_revision
from pinfold.store.documents import write_document
from pinfold.store.location import Location
from pinfold.work.evaluate.harness import OWN_TASKS, builtin_tasks, loading_data_by

_FILE_FORMATS = ("json", "csv", "parquet", "arrow", "text")


def fetch_benchmark(out: Path, settings: Benchmark, tasks: Path | None = None) -> dict[str, int]:
    if tasks and not tasks.is_dir():
        raise InputError(f"The input tasks of {settings.name} must be a folder of YAML files.")
    with tempfile.TemporaryDirectory(prefix="pinfold-") as cache:
        fetcher = _Fetcher(
            settings, tasks, functools.partial(datasets.load_dataset, cache_dir=cache)
        )
        with loading_data_by(fetcher.fetch, out):
            loaded, files = _load(settings.task, tasks)
        if settings.revision and not fetcher.has_used_revision:
            raise InputError(
                f"The revision of {settings.name} applies to none of its data. Unset it."
            )
        counts = [len(task.eval_docs) for task in loaded.values()]
        with (out / "rows.jsonl").open("w", encoding="utf-8") as rows:
            for row in (row for task in loaded.values() for row in task.eval_docs):
                print(json.dumps(row, default=str), file=rows)
    if tasks:
        _keep_definitions(files, tasks.resolve(), out / OWN_TASKS)
    # Reading all of the harness's folders takes seconds.
    theirs = [f.relative_to(builtin_tasks()) for f in files if f.is_relative_to(builtin_tasks())]
    folders = sorted({file.parts[0] for file in theirs})
    described = {name: settings.get(name) for name in ("task", "shots", "chat")}
    write_document(Location.parse(out) / BENCHMARK_FILE, described | {"folders": folders})
    return {"tasks": len(counts), "rows": sum(counts)}


def _load(name: str, own: Path | None) -> tuple[dict[str, Any], list[Path]]:
    """With the files that define them."""
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=own and str(own))
    if name not in manager.all_tasks:
        raise InputError(
            f"lm-evaluation-harness has no task {brief(name)}, and no YAML file that it can read "
            f"names one. {close_choice(name, manager.all_tasks)}"
        )
    loaded = manager.load([name])
    for task in (task for task in loaded["tasks"].values() if task.config.unsafe_code):
        raise InputError(f"{task.task_name} runs the code that a model writes. pinfold does not.")
    entries = filter(None, map(manager.task_index.get, [*loaded["tasks"], *loaded["groups"]]))
    return loaded["tasks"], [one.yaml_path for one in entries if one.yaml_path]


def _keep_definitions(files: list[Path], own: Path, kept: Path) -> None:
    """Only what these tasks need, so that another task in the folder rescores nothing."""
    waiting = list(files)
    while waiting:
        file = Path(os.path.normpath(waiting.pop()))
        if not file.is_relative_to(own) or (copy := kept / file.relative_to(own)).exists():
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content := file.read_bytes())
        if file.suffix != ".py":
            included = yaml.load(content, yaml.BaseLoader).get("include", [])
            waiting += map(
                file.parent.joinpath, [included] if isinstance(included, str) else included
            )
            waiting += own.rglob("*.py") if b"!function" in content else ()


class _Fetcher:
    def __init__(self, settings: Benchmark, own: Path | None, load: Callable[..., Any]) -> None:
        self.has_used_revision = False
        self._settings, self._own, self._load = settings, own, load

    def fetch(self, path: str, name: str | None, options: dict[str, Any], kept: Path) -> Any:
        if path in _FILE_FORMATS:
            options = options | {"data_files": self._files(options.get("data_files"))}
        elif self._own and (self._own / path).is_dir():
            path = self._files(path)
        elif not COMMIT.fullmatch(str(options.get("revision"))):
            if not self._settings.revision:
                raise InputError(
                    f"{self._settings.task} reads {path} from the hub at no fixed commit. Give "
                    f"{self._settings.name} that data set's revision."
                )
            self.has_used_revision = True
            options = options | {"revision": self._settings.revision}
        found = self._load(path, name, **options)
        for split, rows in found.items() if isinstance(found, dict) else [("", found)]:
            kept.mkdir(parents=True, exist_ok=True)
            rows.to_parquet(kept / f"split-{split}")
        return found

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
