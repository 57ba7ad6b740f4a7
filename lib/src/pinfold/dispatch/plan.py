"""Resolving an experiment's runs: real sizes, hashes of inputs, and ids."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pinfold.data.files import content_digest, digest_without_reading
from pinfold.data.pretrained import Pretrained, pretrained_in
from pinfold.data.tokenizer import tokenizer_digest
from pinfold.dispatch.length import measure
from pinfold.dispatch.lineage import Parent, find_parent
from pinfold.pins import harness
from pinfold.pins.identity import recipe_id, run_id
from pinfold.pins.lock import Lock
from pinfold.pins.modules import modules_of
from pinfold.pins.project import Project
from pinfold.spec.data import Source, has_revision, is_url, why_missing
from pinfold.spec.run import Run, is_location
from pinfold.store.documents import Document, digest
from pinfold.store.runs import RUN_ID, RunFolder, Store

Effort = Literal["guess", "recall", "trust", "read"]
_DPO_EVALUATIONS = 5


@dataclass(frozen=True)
class Plan:
    run: Run
    """Resolved: steps counted, defaults spelled out, paths absolute."""
    id: str
    inputs: dict[str, str]
    folder: RunFolder
    tokens: int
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
        self._code_digest = functools.cache(lambda name: digest(modules_of(name, project.folder)))
        self._weights_digest = functools.cache(lambda path: Pretrained(path).digest())

    def plan(self, run: Run) -> Plan:
        run = _with_absolute_paths(run, self._project.folder)
        digests = {split: self._source_digest(s) for split, s in run.data.sources.items()}
        inputs = {
            **{
                split: known or digest(run.data.sources[split].path)
                for split, known in digests.items()
            },
            "tokenizer": run.data.tokenizer and self._tokenizer_digest(run.data.tokenizer),
            **{name: self._weights_digest(one.path) for name, one in pretrained_in(run).items()},
            **self._environment,
        }
        if run.torch:
            inputs["code"] = self._code_digest(run.torch.module)
            run.torch.load().check(run)
        steps, tokens = measure(run, inputs)
        run = _spelled_out(run, steps)
        parent = None
        if run.train.init:
            parent = find_parent(run, run.train.init, self._store, inputs)
            run = run.override({"train.init": parent.init})
            inputs["init"] = parent.digest
        identity = run_id(run.to_dict(), inputs)
        provisional = None in digests.values() or any(map(why_missing, run.locations.values()))
        return Plan(run, identity, inputs, self._store.run(identity), tokens, parent, provisional)

    def _read_source_digest(self, source: Source) -> str | None:
        if why_missing(source.path):
            return None
        if not source.is_large or self._effort == "read":
            return content_digest(source)
        if self._effort == "trust":
            return (not source.raw and source.sha256) or content_digest(source)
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
        "parameters": run.parameters,
        "trained_parameters": run.trained_parameters,
        "non_embedding_parameters": run.non_embedding_parameters,
        "steps": run.train.total_steps,
        "tokens": plan.tokens,
        **({"milestones": run.milestones} if run.milestones else {}),
        "recipe": recipe_id(run.to_dict(), plan.inputs),
        "spec": run.to_dict(),
        "inputs": plan.inputs,
        "harness": harness.describe(),
        "lineage": plan.parent.describe() if plan.parent else None,
    }


def shorter_runs(plan: Plan) -> list[str]:
    """The ids of the `wsds` runs that end where one of this run's periods does, longest first."""
    run = plan.run
    *ends, _ = run.schedule.period_ends(run.train.total_steps, run.train.tokens_per_step)
    # A number of evaluations puts them at other steps in a run of another length.
    shorter = [] if run.train.evaluations else [_spelled_out(run, end) for end in reversed(ends)]
    return [run_id(one.to_dict(), plan.inputs) for one in shorter]


def anchor_paths(changes: Mapping[str, object], folder: Path) -> dict[str, object]:
    """Overrides with their relative paths taken from a folder."""
    return {
        path: _absolute(value, folder) if isinstance(value, str) and is_location(path) else value
        for path, value in changes.items()
    }


def _with_absolute_paths(run: Run, folder: Path) -> Run:
    # Only the spelling of each path changes, so what its source declares still holds.
    declared = {
        f"data.{split}.{name}": source.get(name)
        for split, source in run.data.sources.items()
        for name in ("tokens", "pairs", "sha256")
    }
    return run.override(anchor_paths(run.locations, folder) | declared)


def _absolute(path: str, folder: Path) -> str:
    if is_url(path) or RUN_ID.fullmatch(path) or not path.strip():
        return path
    return os.path.normpath(folder / os.path.expanduser(path))


def _spelled_out(run: Run, steps: int) -> Run:
    """One spelling for each run, so that saying a default aloud does not train it again."""
    changes: dict[str, object] = {
        "schedule": run.schedule.resolved(steps, run.train.tokens_per_step),
        "model": run.model.resolved(),
        "torch": run.torch and run.torch.resolved(),
        "train.steps": steps,
        "data.seed": run.train.seed if run.data.seed is None else run.data.seed,
    }
    if run.divergence.patience == run.divergence.replace(patience=None).patience_for(steps):
        changes["divergence.patience"] = None
    if run.dpo and not (run.train.eval_every or run.train.evaluations):
        changes["train.evaluations"] = _DPO_EVALUATIONS
    if run.dpo and run.dpo.lora:
        changes["dpo.lora"] = run.dpo.lora.resolved()
    return run.override(changes)
