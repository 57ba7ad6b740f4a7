"""Scoring a benchmark: lm-evaluation-harness asks and counts, and our runtime answers."""

import collections
import functools
import math
import numbers
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import lm_eval
import pyarrow.ipc
import pyarrow.parquet
from lm_eval.tasks import TaskManager

from pinfold.data.sources.inputs import Input, require_digest
from pinfold.inference.runtime import Loaded
from pinfold.nodes.evaluate.spec import BENCHMARK_FILE
from pinfold.nodes.evaluate.work.benchmark_model import HarnessModel
from pinfold.nodes.evaluate.work.lm_eval_tasks import (
    OWN_TASKS,
    builtin_tasks,
    loading_data_by,
    pinning_libraries,
    without_network,
)
from pinfold.nodes.evaluate.work.sheet import Sheet
from pinfold.spec.errors import InputError
from pinfold.store.documents import Document, read_document
from pinfold.store.location import Location

_RESAMPLES = 1000
"""This many resamples give the error of a metric that is no mean."""
_NO_MATCH = "[invalid]"
"""The harness's filters give this for a reply in which their pattern is not found."""


def score_benchmark(
    loaded: Loaded, path: str, expected: str, rows: int | None, sheet: Sheet, scratch: Path
) -> None:
    folder = Input(path).copy_to(scratch / "benchmark", as_links=False)
    require_digest("benchmark", path, folder, expected)
    benchmark = read_document(Location.parse(folder) / BENCHMARK_FILE) or {}
    folders = [*(builtin_tasks() / name for name in benchmark["folders"]), folder / OWN_TASKS]
    loaded.runtime  # noqa: B018  (downloads a hub model's weights, while that is allowed)
    with (
        loading_data_by(functools.partial(_from_its_copy, scratch / "arrow"), folder),
        pinning_libraries(benchmark.get("modules", []), folder),
        without_network(benchmark["task"]),
    ):
        found = lm_eval.simple_evaluate(
            HarnessModel(loaded, sheet.notes),
            tasks=[benchmark["task"]],
            task_manager=TaskManager(include_path=folders, include_defaults=False),
            num_fewshot=benchmark["shots"],
            apply_chat_template=benchmark["chat"],
            limit=rows,
            bootstrap_iters=_RESAMPLES,
            torch_random_seed=None,
        )
    _fill(sheet, found, benchmark["task"])


def _from_its_copy(scratch: Path, path: str, name: object, options: object, kept: Path) -> Any:
    if not kept.exists():
        raise InputError(f"The task asks for {path} only as it is scored, so that is in no id.")
    (folder := scratch / kept.name).mkdir(parents=True, exist_ok=True)
    splits = {}
    for file in sorted(kept.iterdir()):
        if not (arrow := folder / file.name).exists():
            table = pyarrow.parquet.read_table(file)
            with pyarrow.ipc.new_stream(arrow, table.schema) as writer:
                writer.write_table(table)
        splits[file.name.removeprefix("split-")] = datasets.Dataset.from_file(str(arrow))
    return splits.get("") or datasets.DatasetDict(splits)


def _fill(sheet: Sheet, found: Document, top: str) -> None:
    """A metric of a group's task, or of a filter, has that name before its own."""

    def name_of(task: str, filter: str, metric: str) -> str:
        parts = [*[task] * (task != top), *[filter] * (filter != "none"), metric]
        return "/".join(re.sub(r"\W+", "_", part) for part in parts)

    columns = collections.defaultdict(list)
    for task, samples in found["samples"].items():
        rows: dict[int, Document] = {}
        for one in samples:
            row = rows.setdefault(one["doc_id"], {"scores": {}, "responses": {}})
            row["responses"][one["filter"]] = one["filtered_resps"]
            if _NO_MATCH in one["filtered_resps"]:
                sheet.notes[f"the filter {one['filter']} could parse no answer from the reply"] += 1
            for metric in (m for m in one["metrics"] if isinstance(one[m], numbers.Real)):
                names = {name_of(scope, one["filter"], metric) for scope in (task, top)}
                row["scores"] |= dict.fromkeys(sorted(names), float(one[metric]))
        for number, row in rows.items():
            sheet.add(f"{task}:{number + 1}", row["scores"], responses=row["responses"])
            for name, value in row["scores"].items():
                columns[name].append(value)
    for task, metric, filter, value, stderr in _results(found):
        own = columns[name := name_of(task, filter, metric)]
        sheet.metrics[name] = {
            "value": value if math.isfinite(value) else None,
            "stderr": float(stderr) if isinstance(stderr, numbers.Real) else None,
            "count": len(own) or found["results"][task]["sample_len"],
            "is_mean": bool(own) and math.isclose(statistics.fmean(own), value, abs_tol=1e-9),
            "is_part": task != top and top in found.get("groups", ()),
        }


def _results(found: Document) -> Iterator[tuple[str, str, str, float, Any]]:
    for task, results in found["results"].items():
        for key, value in results.items():
            metric, _, filter = key.partition(",")
            if filter and not metric.endswith("_stderr") and isinstance(value, numbers.Real):
                yield task, metric, filter, float(value), results.get(f"{metric}_stderr,{filter}")
