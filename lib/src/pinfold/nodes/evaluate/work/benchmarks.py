"""Scoring a benchmark with lm-evaluation-harness, whose requests pinfold's runtime answers."""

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
from pinfold.store.scores import ScoredRow

_RESAMPLES = 1000
"""The number of bootstrap resamples for the standard error of a metric that is not a mean."""
_NO_MATCH = "[invalid]"
"""What lm-evaluation-harness's filters return for a reply that their pattern does not match."""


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
        report = lm_eval.simple_evaluate(
            HarnessModel(loaded, sheet.notes),
            tasks=[benchmark["task"]],
            task_manager=TaskManager(include_path=folders, include_defaults=False),
            num_fewshot=benchmark["shots"],
            apply_chat_template=benchmark["chat"],
            limit=rows,
            bootstrap_iters=_RESAMPLES,
            torch_random_seed=None,
        )
    _fill(sheet, report, benchmark["task"])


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


def _fill(sheet: Sheet, report: Document, top: str) -> None:
    """Copy lm-evaluation-harness's results into a sheet.

    The name of a group's task, or of a filter, is put before the name of its metric.
    """

    def name_of(task: str, filter: str, metric: str) -> str:
        parts = [task] if task != top else []
        if filter != "none":
            parts.append(filter)
        parts.append(metric)
        return "/".join(re.sub(r"\W+", "_", part) for part in parts)

    columns = collections.defaultdict(list)
    for task, samples in report["samples"].items():
        rows: dict[int, ScoredRow] = {}
        for sample in samples:
            row = rows.setdefault(sample["doc_id"], {"scores": {}, "responses": {}})
            row["responses"][sample["filter"]] = sample["filtered_resps"]
            if _NO_MATCH in sample["filtered_resps"]:
                note = f"the filter {sample['filter']} could parse no answer from the reply"
                sheet.notes[note] += 1
            for metric in sample["metrics"]:
                if isinstance(sample[metric], numbers.Real):
                    names = {name_of(scope, sample["filter"], metric) for scope in (task, top)}
                    row["scores"] |= dict.fromkeys(sorted(names), float(sample[metric]))
        for number, row in rows.items():
            sheet.add(f"{task}:{number + 1}", row["scores"], responses=row["responses"])
            for name, value in row["scores"].items():
                columns[name].append(value)
    for task, metric, filter, value, stderr in _results(report):
        column = columns[name := name_of(task, filter, metric)]
        sheet.metrics[name] = {
            "value": value if math.isfinite(value) else None,
            "stderr": float(stderr) if isinstance(stderr, numbers.Real) else None,
            "count": len(column) or report["results"][task]["sample_len"],
            "is_mean": bool(column) and math.isclose(statistics.fmean(column), value, abs_tol=1e-9),
            "is_part": task != top and top in report.get("groups", ()),
        }


def _results(report: Document) -> Iterator[tuple[str, str, str, float, Any]]:
    for task, results in report["results"].items():
        for key, value in results.items():
            metric, _, filter = key.partition(",")
            if filter and not metric.endswith("_stderr") and isinstance(value, numbers.Real):
                yield task, metric, filter, float(value), results.get(f"{metric}_stderr,{filter}")
