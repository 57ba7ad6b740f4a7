"""Resolving an experiment's runs: real sizes, hashes of inputs, and ids."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pinfold.data.files import content_digest, digest_without_reading
from pinfold.data.prepare import prepare_split
from pinfold.data.tokenizer import tokenizer_digest
from pinfold.dispatch.lineage import Parent, find_parent
from pinfold.pins import harness
from pinfold.pins.identity import run_id
from pinfold.pins.lock import Lock
from pinfold.pins.project import Project
from pinfold.spec.data import Source, has_revision, is_url
from pinfold.spec.errors import InputError
from pinfold.spec.run import Run
from pinfold.store.documents import Document, digest
from pinfold.store.runs import RUN_ID, RunFolder, Store

Effort = Literal["guess", "recall", "trust", "read"]
_PATH_SETTINGS = ("data.train.path", "data.validation.path", "data.tokenizer", "train.init.run")


@dataclass(frozen=True)
class Plan:
    run: Run
    """Resolved: steps counted, defaults spelled out, paths absolute."""
    id: str
    inputs: dict[str, str]
    folder: RunFolder
    parent: Parent | None = None
    provisional: bool = False
    """The id will change once a source that planning did not read has been hashed."""


class Planner:
    """A remote source that declares its size is known by `effort`.

    `guess` asks nobody, `recall` asks the store, `trust` reads it unless it declares its digest
    too, and `read` reads it.
    """

    def __init__(
        self, project: Project, lock: Lock, drift: list[str], store: Store, effort: Effort
    ) -> None:
        self._project = project
        self._store = store
        self._effort = effort
        self._environment = {"lock": lock.sha256, "harness": harness.describe()["tree"]}
        if drift:
            self._environment["drift"] = digest(drift)
        self._source_digest = functools.cache(self._read_source_digest)
        self._tokenizer_digest = functools.cache(tokenizer_digest)

    def plan(self, run: Run) -> Plan:
        run = _with_absolute_paths(run, self._project.folder)
        digests = {split: self._source_digest(s) for split, s in run.data.sources.items()}
        inputs = {
            **{
                split: known or digest(run.data.sources[split].path)
                for split, known in digests.items()
            },
            "tokenizer": self._tokenizer_digest(run.data.tokenizer),
            **self._environment,
        }
        run = _spelled_out(run, inputs)
        parent = None
        if run.train.init:
            parent = find_parent(run, run.train.init, self._store, inputs["tokenizer"])
            run = run.override({"train.init": parent.init})
            inputs["init"] = parent.digest
        identity = run_id(run.to_dict(), inputs)
        provisional = None in digests.values()
        return Plan(run, identity, inputs, self._store.run(identity), parent, provisional)

    def _read_source_digest(self, source: Source) -> str | None:
        if not source.is_large or self._effort == "read":
            return content_digest(source)
        if self._effort == "trust":
            return source.sha256 or content_digest(source)
        is_named = source.sha256 or has_revision(source.path)
        asks = self._effort == "recall" and not is_named
        return (asks and self._store.source_digest(source.path)) or digest_without_reading(source)


def record_header(plan: Plan, project: Project) -> Document:
    """What a run's record says before any training."""
    run = plan.run
    return {
        "id": plan.id,
        "name": run.label,
        "experiment": project.name,
        "parameters": run.model.parameters,
        "steps": run.train.total_steps,
        "tokens": run.train.total_steps * run.train.tokens_per_step,
        "spec": run.to_dict(),
        "inputs": plan.inputs,
        "harness": harness.describe(),
        "lineage": plan.parent.describe() if plan.parent else None,
    }


def anchor_paths(changes: Mapping[str, object], folder: Path) -> dict[str, object]:
    """Overrides with their relative paths taken from a folder."""
    settings = {*_PATH_SETTINGS, "data.train", "data.validation", "train.init"}
    return {
        path: _absolute(value, folder) if path in settings and isinstance(value, str) else value
        for path, value in changes.items()
    }


def _with_absolute_paths(run: Run, folder: Path) -> Run:
    changes = anchor_paths(
        {path: run.get(path) for path in _PATH_SETTINGS if run.get(path)}, folder
    )
    # Only the spelling of each path changes, so what its source declares still holds.
    for split, source in run.data.sources.items():
        changes |= {f"data.{split}.tokens": source.tokens, f"data.{split}.sha256": source.sha256}
    return run.override(changes)


def _absolute(path: str, folder: Path) -> str:
    if is_url(path) or RUN_ID.fullmatch(path) or not path.strip():
        return path
    return os.path.normpath(folder / os.path.expanduser(path))


def _spelled_out(run: Run, inputs: Mapping[str, str]) -> Run:
    """One spelling for each run, so that saying a default aloud does not train it again."""
    train = run.train
    steps = train.steps
    if steps is None:
        # A declared size gives the rows that it would fill with no padding.
        declared = run.data.train.tokens
        rows = -(-declared // train.seq_len) if declared else None
        steps = train.steps_for(rows or prepare_split(run, "train", inputs).rows)
    if steps > 10**9:
        raise InputError(f"train.epochs={train.epochs} is more than the limit of 10^9 steps.")
    usual_patience = run.divergence.replace(patience=None).patience_for(steps)
    if run.divergence.patience == usual_patience:
        run = run.override({"divergence.patience": None})
    return run.override(
        {
            "schedule.floor": run.schedule.floor or None,
            "model": run.model.resolved(),
            "train.steps": steps,
            "data.seed": train.seed if run.data.seed is None else run.data.seed,
        }
    )
