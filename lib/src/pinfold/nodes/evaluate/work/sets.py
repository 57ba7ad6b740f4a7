"""An evaluation's function: each set is scored unless the store has its scores for this model."""

import contextlib
import functools
import math
import pkgutil
import statistics
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from pinfold.data.shards.blocks import ArrayFile
from pinfold.data.shards.cached import publish, summary_of
from pinfold.data.sources.files import require_unchanged
from pinfold.data.sources.inputs import require_digest
from pinfold.guard.reports import GuardReport, merged
from pinfold.inference.journal import JOURNALS, Journal
from pinfold.inference.resumable import Resumable
from pinfold.inference.runtime import Loaded
from pinfold.nodes.evaluate.rows import read_set
from pinfold.nodes.evaluate.spec import BENCHMARK_SCORER, Evaluate
from pinfold.nodes.evaluate.work import generations, likelihoods
from pinfold.nodes.evaluate.work.judge_process import judging
from pinfold.nodes.evaluate.work.loading import open_model
from pinfold.nodes.evaluate.work.sheet import Sheet, SheetSummary
from pinfold.nodes.function.spec import ArtifactJob
from pinfold.runner.calling import inner_reports
from pinfold.spec.declarations import split_key
from pinfold.spec.errors import InputError
from pinfold.store.documents import digest, write_document
from pinfold.store.location import Location
from pinfold.store.records import Row
from pinfold.store.runs import Store
from pinfold.store.scores import SCORES, Metric, Scores, SetSummary, flat_metrics, rows_file

_SCORERS: dict[str, Callable[[Loaded, Any, Any, Sheet], None]] = {
    "texts": likelihoods.score_texts,
    "pairs": likelihoods.score_pairs,
    "tasks": likelihoods.score_tasks,
    "answers": generations.score_answers,
    "samples": generations.keep_samples,
}


def evaluate(out: Path, settings: Evaluate, job: ArtifactJob) -> Row:
    """Score each set. With a `share`, only put that share of the work into the journals."""
    cache = Store.open(job.store).shared_cache
    share = (0, 1) if job.share is None else (job.share, job.placement.tasks or 1)
    sets: dict[str, SetSummary] = {}
    metrics: dict[str, Metric] = {}
    with contextlib.ExitStack() as stack:
        loaded = functools.cache(lambda: open_model(settings, job, stack))
        for split, planned in job.header["sets"].items():
            entry = cache / "scores" / planned["key"]
            if (summary := cast(SheetSummary | None, summary_of(entry, math.inf))) is None:
                print(f"Scoring {split}")
                journal = Journal(cache / JOURNALS / planned["journal"])
                summary = _score(Resumable(loaded(), journal, share), settings, split, job, entry)
                print(journal.describe())
            else:
                print(f"{split} has been scored on this model before")
            if job.share is not None:
                continue
            inner_reports.extend(filter(None, [summary.get("guard")]))
            rows = ArrayFile(entry / "rows", "<u1").read_bytes(0)
            (Location.parse(out) / rows_file(split)).write(rows)
            sets[split] = {"count": summary["count"], "notes": summary["notes"]}
            metrics |= _named(split, summary["metrics"], planned["measure"])
    if job.share is not None:
        return {}
    scores = Scores(sets=sets, metrics=metrics | _of_groups(metrics))
    write_document(Location.parse(out) / SCORES, scores)
    return flat_metrics(scores)


def _score(
    loaded: Loaded, settings: Evaluate, split: str, job: ArtifactJob, entry: Location
) -> SheetSummary:
    """Score a set, and publish it at `entry` unless this is only one worker's share."""
    kind, set_settings = split.partition(".")[0], settings.sets[split]
    reports: list[GuardReport] = []
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
        (folder := Path(scratch, "entry")).mkdir()
        with (folder / "rows").open("wb") as file:
            sheet = Sheet(file)
            if kind == "answers" and job.share is not None:  # No judge may see a blank reply.
                prompts = (posed.prompt for posed in read_set(settings, split))
                generations.keep_samples(loaded, prompts, set_settings, sheet)
            elif kind == "answers" and set_settings.function:
                with judging(set_settings, job, reports) as judge:
                    rows = read_set(settings, split)
                    generations.score_answers(loaded, rows, set_settings, sheet, judge)
            elif kind in _SCORERS:
                how = settings.max_unknown if kind == "texts" else set_settings
                _SCORERS[kind](loaded, read_set(settings, split), how, sheet)
            else:
                scorer = pkgutil.resolve_name(BENCHMARK_SCORER)
                scorer(loaded, set_settings, job.inputs[split], settings.rows, sheet, Path(scratch))
        if not sheet.rows:
            why = "; ".join(f"{count:,} {note}" for note, count in sheet.notes.items())
            raise InputError(f"No row of {split} could be scored: {why}.")
        for name, source in settings.sources.items():
            require_unchanged(source, job.inputs[name])
        for setting, path in settings.declared_inputs.items():
            # Only a link can have changed, and a hub's files count by their revision.
            if any(file.is_symlink() for file in (Path(path), *Path(path).rglob("*"))):
                require_digest(split_key(Evaluate, setting)[1], path, None, job.inputs[setting])
        summary = sheet.summary()
        summary["guard"] = merged(reports)
        if job.share is None:
            publish(folder, summary, entry)
    return summary


def _named(split: str, metrics: Mapping[str, Metric], measure: str) -> dict[str, Metric]:
    """Return a set's metrics under the names that they have in training."""
    named = {}
    for name, metric in metrics.items():
        entry = named[f"eval/{split.replace('.', '/')}/{name}"] = metric.copy()
        over = entry.pop("over", None)
        entry.update({"split": split, "column": name, "measure": digest([measure, over])[:16]})
    return named


def _of_groups(metrics: Mapping[str, Metric]) -> dict[str, Metric]:
    """Return the mean metrics of each group of tasks. As in training, each task counts the same."""
    groups: dict[str, list[Metric]] = {}
    for metric in metrics.values():
        group, is_member, _ = metric["split"].partition("/")
        if is_member and group.startswith("tasks."):
            groups.setdefault(f"eval/{group.replace('.', '/')}/{metric['column']}", []).append(
                metric
            )
    means: dict[str, Metric] = {}
    for name, members in groups.items():
        # A task's metrics are means of finite numbers, so each has a value.
        values = [cast(float, metric["value"]) for metric in members]
        errors = [metric["stderr"] for metric in members if metric["stderr"] is not None]
        means[name] = {
            "value": statistics.fmean(values),
            "stderr": math.hypot(*errors) / len(members) if len(errors) == len(members) else None,
            "count": sum(metric["count"] for metric in members),
            "measure": digest([metric["measure"] for metric in members])[:16],
            "is_mean": False,
        }
    return means
