"""Planning one node: its real sizes, the hashes of its inputs, and its id."""

import contextlib
import dataclasses
import functools
import importlib.util
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pinfold.data.sources.files import content_digest, digest_without_reading, names_digest
from pinfold.data.sources.inputs import Input
from pinfold.data.tokens.tokenizer import tokenizer_digest
from pinfold.graph.planning.declared import tools_and_variables
from pinfold.graph.planning.plans import ArtifactPlan, Plan, TokensPlan, with_paths
from pinfold.graph.site import Site
from pinfold.models import trials
from pinfold.models.pretrained import Pretrained, pretrained_in
from pinfold.nodes.evaluate.plan.benchmarks import modules_of_benchmarks
from pinfold.nodes.evaluate.plan.set_keys import plan_sets
from pinfold.nodes.evaluate.spec import BENCHMARK_FILE, Benchmark, Evaluate
from pinfold.nodes.function.models import locate
from pinfold.nodes.function.spec import Artifact
from pinfold.nodes.train.plan.lineage import find_parent
from pinfold.nodes.train.plan.placement import deciding_placement
from pinfold.nodes.train.plan.tokenizing import packed_rows, plan_tokenizing, token_cache
from pinfold.nodes.train.plan.vocabulary import with_room_for_new_tokens
from pinfold.nodes.train.spec.run import Run, is_location
from pinfold.objectives import objective_of
from pinfold.project.ids.identity import node_id
from pinfold.project.ids.imports import Imports
from pinfold.spec.components import module_of
from pinfold.spec.declarations import key_of, split_key
from pinfold.spec.errors import InputError, warn_once
from pinfold.spec.node import is_reference
from pinfold.spec.paths import has_revision, is_url, why_missing
from pinfold.spec.signature import Call, checked_options, require_importable
from pinfold.spec.sources import Source
from pinfold.store.documents import Document, digest
from pinfold.store.location import Location
from pinfold.store.runs import RUN_ID

Effort = Literal["guess", "recall", "trust", "read"]


class UntokenizedError(Exception):
    """A run's length is in epochs, and a job has yet to count its rows."""

    def __init__(self, tokenizing: TokensPlan) -> None:
        self.tokenizing = tokenizing


class Planner:
    """A remote source that declares its size is known by `effort`.

    `guess` asks nobody, `recall` asks the store, `trust` reads it unless it declares its digest
    too, and `read` reads it. A path that is missing, or is still a node, makes an id provisional.
    """

    def __init__(self, site: Site, effort: Effort, looks: bool = True) -> None:
        self._site = site
        self._looks = looks
        self._effort = effort
        self._source_digest = functools.cache(self._read_source_digest)
        self._tokenizer_digest = functools.cache(tokenizer_digest)
        self._weights_digest = functools.cache(lambda path: Pretrained(path).digest())
        self._input_digest = functools.cache(self._read_input_digest)

    def plan(self, run: Run) -> Plan:
        run, store = self._settled(run), self._site.store
        imports, inputs, provisional = self._inputs_of(run)
        tokenizing = plan_tokenizing(self._site, run, inputs, provisional)
        if tokenizing and objective_of(run).counts_packed_rows:
            if not (rows := self._looks and packed_rows(tokenizing)):
                raise UntokenizedError(tokenizing)
            run = run.override({"train.steps": objective_of(run).steps_for(rows)})
        # In this machine's cache: planning writes nothing into a store.
        cache = dataclasses.replace(
            token_cache(self._site), home=None, is_filled_by_a_job=bool(tokenizing)
        )
        steps, tokens = objective_of(run, cache).length(inputs)
        run = _spelled_out(run, steps)
        if run.schedule.function and not trials.lacks_inputs(run, "schedule"):
            trials.check_schedule(run)
        if placement := deciding_placement(run, self._site.cluster_for(run)):
            inputs["placement"] = placement
        parent = None
        if run.train.init and not is_reference(run.train.init.run):
            parent = find_parent(run, run.train.init, store, inputs)
            run = run.override({"train.init": parent.init})
            inputs["init"] = parent.digest
        identity = node_id(run.to_dict(), inputs)
        folder = store.run(identity)
        return Plan(
            run, identity, inputs, folder, tokens, parent, provisional, imports, None, tokenizing
        )

    def preview(self, run: Run) -> Plan | None:
        """Of a run that waits for other nodes. None if they decide its length."""
        if objective_of(run).has_known_length and not trials.lacks_inputs(run, "jax"):
            with contextlib.suppress(UntokenizedError):
                return self.plan(run)
        self._inputs_of(self._settled(run))  # Raises what is wrong.
        return None

    def plan_artifact(self, artifact: Artifact) -> ArtifactPlan:
        site, artifact = self._site, self.anchored(artifact)
        _warn_of_paths(artifact, site.project.folder)
        has_benchmark = isinstance(artifact, Benchmark) or getattr(artifact, "benchmarks", None)
        if has_benchmark and not importlib.util.find_spec("lm_eval"):
            raise InputError(
                f"{artifact.name} needs lm_eval. Add pinfold[benchmarks] to the "
                "dependencies, and run `uv run pinfold lock`."
            )
        # An accelerator's packages may be installed only on its nodes.
        options = self._options(Call.of(artifact), not artifact.resources.accelerator)
        artifact = artifact.replace(options=options)
        inputs = self._declared(artifact) | self._rows_of(artifact)
        model = locate(site, artifact) if artifact.uses_a_model else None
        if model:
            artifact = artifact.replace(model=model.path, engine=model.runtime)
            inputs["model"] = model.digest
        if isinstance(artifact, Evaluate):
            artifact, inputs = self._with_sets(artifact), inputs | self._benchmarks_of(artifact)
        components = [*artifact.components, *(model.components if model else ())]
        imports = site.imports.of_artifact(artifact, components, modules_of_benchmarks(artifact))
        inputs |= self._code(imports)
        identity = node_id(artifact.to_dict(), inputs)
        provisional = any(map(why_missing, artifact.locations.values()))
        folder = site.store.artifacts.run(identity)
        header: Document = {}
        if model and isinstance(artifact, Evaluate):
            sets = plan_sets(site, artifact, model, inputs)
            header = {"scored": model.scored, "sets": sets, **model.header}
        return ArtifactPlan(artifact, identity, inputs, folder, provisional, imports, header)

    def _with_sets(self, node: Evaluate) -> Evaluate:
        """With the options of its functions checked."""
        answers = {
            name: one.replace(options=self._options(Call.of_answers(one))) if one.function else one
            for name, one in (node.answers or {}).items()
        }
        return node.replace(answers=answers)

    def _benchmarks_of(self, node: Evaluate) -> dict[str, str]:
        named = {f"benchmarks.{name}": path for name, path in (node.benchmarks or {}).items()}
        for setting, path in named.items():
            if not why_missing(path) and not (Location.parse(path) / BENCHMARK_FILE).exists():
                raise InputError(f"{node.name}: {setting} must be a pinfold.Benchmark, not {path}.")
        return {setting: self._input_digest(path) for setting, path in named.items()}

    def anchored[N: (Run, Artifact)](self, node: N) -> N:
        folder = self._site.project.folder
        return with_paths(node, {s: _absolute(path, folder) for s, path in node.locations.items()})

    def _options(self, call: Call, must_import: bool = True) -> dict[str, object] | None:
        modules = self._site.modules
        options = checked_options(call, modules.tree_of(call.function))
        if must_import:
            require_importable(call.owner, modules.imported_by(module_of(call.function)))
        return options or None

    def _settled(self, run: Run) -> Run:
        """With whole paths, checked options, and embeddings for all of its tokens."""
        run = self.anchored(run)
        options = {f"{path}.options": self._options(call) for path, call in run.calls.items()}
        run = with_room_for_new_tokens(run.override(options) if options else run)
        if run.model.is_unknown or trials.lacks_inputs(run, "jax"):
            return run
        if run.optimizer.groups:
            found = run.inventory.parameters
            run.optimizer.check_groups([name for name in found if found[name].is_trained])
        if run.model.is_foreign and run.train.seq_len > (
            most := run.inventory.positions or math.inf
        ):
            raise InputError(
                f"This {run.model.architecture} has {most:,} positions, and train.seq_len is "
                f"{run.train.seq_len:,}. Lower that."
            )
        return run

    def _inputs_of(self, run: Run) -> tuple[Imports, dict[str, str], bool]:
        """With whether they are provisional."""
        sources = run.data.sources
        digests = {split: self._source_digest(source) for split, source in sources.items()}
        imports = self._site.imports.of(run)
        inputs = {
            **{split: known or digest(sources[split].path) for split, known in digests.items()},
            "tokenizer": run.data.tokenizer and self._tokenizer_digest(run.data.tokenizer),
            **{name: self._weights_digest(one.path) for name, one in pretrained_in(run).items()},
            **self._declared(run),
            **self._code(imports),
        }
        if run.torch:
            run.torch.load().check(run)
        is_lacking = any(map(why_missing, run.locations.values()))
        return imports, inputs, None in digests.values() or is_lacking

    def _declared(self, node: Run | Artifact) -> dict[str, str]:
        """Return what stands in the id for all that the experiment's own code declares."""
        digests = {}
        for setting, path in node.declared_inputs.items():
            try:
                digests[key_of(setting)] = self._input_digest(path)
            except InputError as error:
                name = split_key(setting)[1]
                raise InputError(f"The input {name} of {node.label}: {error}") from None
        return digests | tools_and_variables(node, self._site.cluster)

    def _rows_of(self, artifact: Artifact) -> dict[str, str]:
        digests = {}
        for setting, source in artifact.sources.items():
            try:
                # A declared digest is checked when the node's job is made, or by its worker.
                declared = is_url(source.path) and source.sha256
                digests[setting] = declared or self._source_digest(source) or digest(source.path)
            except InputError as error:
                raise InputError(f"The {setting} of {artifact.name}: {error}") from None
            if setting == "source" and artifact.follows_file_names and not why_missing(source.path):
                digests["names"] = names_digest(source)
        return digests

    def _code(self, imports: Imports) -> dict[str, str]:
        hidden = imports.hidden_packages
        drift = [line for line in self._site.drift if line.split()[0] not in hidden]
        return imports.inputs | ({"drift": digest(drift)} if drift else {})

    def _read_input_digest(self, path: str) -> str:
        if why_missing(path):
            return digest(path)
        if f"{self._site.store.location}/".startswith(f"{path.rstrip('/')}/"):
            raise InputError(
                f"{path} holds the store, so every launch would change it. Give the files "
                "themselves, or the node that makes them."
            )
        return Input(path).digest()

    def _read_source_digest(self, source: Source) -> str | None:
        if why_missing(source.path):
            return None
        if not source.is_large or self._effort == "read":
            return content_digest(source)
        if self._effort == "trust":
            return (not source.raw and source.sha256) or content_digest(source)
        is_named = source.sha256 or has_revision(source.path)
        asks = self._effort == "recall" and not is_named
        known = asks and self._site.store.source_digest(source.path)
        return known or digest_without_reading(source)


def shorter_runs(plan: Plan) -> list[str]:
    """The ids of the `wsds` runs that end where one of this run's periods does, longest first."""
    run = plan.run
    *ends, _ = run.schedule.period_ends(run.train.total_steps, run.train.tokens_per_step)
    # A number of evaluations puts them at other steps in a run of another length.
    shorter = [] if run.train.evaluations else [_spelled_out(run, end) for end in reversed(ends)]
    return [node_id(one.to_dict(), plan.inputs) for one in shorter]


def anchor_paths(changes: Mapping[str, object], folder: Path) -> dict[str, object]:
    """Overrides of a run, with their relative paths taken from a folder."""
    return {
        path: _absolute(value, folder) if isinstance(value, str) and is_location(path) else value
        for path, value in changes.items()
    }


def _absolute(path: str, folder: Path) -> str:
    if is_url(path) or RUN_ID.fullmatch(path) or not path.strip():
        return path
    return os.path.normpath(folder / os.path.expanduser(path))


def _warn_of_paths(artifact: Artifact, folder: Path) -> None:
    """Warn of undeclared paths while planning, since the guard acts only after the queue."""
    for name, value in (artifact.options or {}).items():
        is_absolute = isinstance(value, str) and value.startswith(("/", "~")) and len(value) > 1
        if is_absolute and os.path.exists(_absolute(value, folder)):
            warn_once(
                f"The option {name} of {artifact.name} is a path, which the function will not be "
                "allowed to read. If it must, move the path to inputs."
            )


def _spelled_out(run: Run, steps: int) -> Run:
    """One spelling for each run, so that saying a default aloud does not train it again."""
    changes: dict[str, object] = {
        "schedule": run.schedule.resolved(steps, run.train.tokens_per_step),
        "model": run.model.resolved(),
        "torch": run.torch and run.torch.resolved(),
        "engine": "torch" if run.engine_name == "torch" and not run.torch else None,
        "train.steps": steps,
        "data.seed": run.train.seed if run.data.seed is None else run.data.seed,
    }
    if run.divergence.patience == run.divergence.replace(patience=None).patience_for(steps):
        changes["divergence.patience"] = None
    if run.objective_name == run.replace(objective=None).objective_name:
        changes["objective"] = None
    return run.override(changes | objective_of(run).defaults())
