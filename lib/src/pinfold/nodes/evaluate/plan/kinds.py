"""How an evaluation and a benchmark are planned."""

import dataclasses
import importlib
from collections.abc import Sequence
from typing import Any

from pinfold.graph.context import LaunchContext
from pinfold.graph.planning.hashing import InputHasher
from pinfold.graph.planning.plans import Plan, Reading
from pinfold.graph.planning.resolver import Resolver
from pinfold.inference.model import checkpoint_at
from pinfold.nodes.evaluate.plan.benchmarks import (
    checked_needs,
    describe_needs,
    modules_of_benchmarks,
)
from pinfold.nodes.evaluate.plan.model_nodes import ModelNodeKind
from pinfold.nodes.evaluate.plan.models import locate
from pinfold.nodes.evaluate.plan.set_keys import plan_sets
from pinfold.nodes.evaluate.spec import BENCHMARK_FILE, Benchmark, Evaluate
from pinfold.nodes.function.plan import FunctionKind
from pinfold.nodes.function.spec import Artifact
from pinfold.project.ids.imports import Code
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Use
from pinfold.spec.paths import why_missing
from pinfold.store.location import Location
from pinfold.store.outputs import relocated
from pinfold.store.records import KindHeader
from pinfold.store.runs import export_name

_CHOICE_METRICS = ("accuracy", "accuracy_per_token", "loss")
_METRICS = {
    "texts": ("loss", "bits_per_byte"),
    "pairs": (*_CHOICE_METRICS, "margin"),
    "tasks": (*_CHOICE_METRICS, "accuracy_per_character"),
    "answers": ("accuracy", "match", "parsed"),
}
"""The metrics of each kind of set that the harness scores itself."""


class BenchmarkKind(FunctionKind[Benchmark]):
    def plan_artifact(
        self, context: LaunchContext, hasher: InputHasher, node: Benchmark
    ) -> Plan[Benchmark]:
        _require_lm_eval(node)
        node, inputs = self.settle(context, hasher, node)
        modules = tuple(needs.imported) if (needs := checked_needs(node)) else ()
        code = dataclasses.replace(self.code_of(node), further_modules=modules)
        return self.identified(context, hasher, node, inputs, code)

    def notes(self, node: Benchmark) -> list[str]:
        return [note] if (note := describe_needs(node)) else []


class EvaluateKind(ModelNodeKind[Evaluate]):
    def plan_artifact(
        self, context: LaunchContext, hasher: InputHasher, node: Evaluate
    ) -> Plan[Evaluate]:
        if node.benchmarks:
            _require_lm_eval(node)
        node, inputs = self.settle(context, hasher, node)
        model = locate(context, node)
        answers = {
            name: settings.replace(options=hasher.checked_options(settings.call))
            if settings.function
            else settings
            for name, settings in (node.answers or {}).items()
        }
        node = node.replace(model=model.path, engine=model.runtime, answers=answers)
        inputs |= {"model": model.digest} | _benchmark_digests(node, hasher)

        def code_of(components: list[str], split: str | None) -> Code:
            modules = tuple(modules_of_benchmarks(node, [split] if split else []))
            return dataclasses.replace(self.code_of(node, components), further_modules=modules)

        code = self.code_of(node, [*node.components, *model.components])
        modules = tuple(modules_of_benchmarks(node, node.sets))
        code = dataclasses.replace(code, further_modules=modules)
        plan = self.identified(context, hasher, node, inputs, code)
        sets = plan_sets(context, node, model, plan.inputs, code_of)
        header: KindHeader = {"scored": model.scored, "sets": sets, **model.header}
        return dataclasses.replace(plan, header=header)

    def job_fields(self, context: LaunchContext, plan: Plan[Evaluate], dry: bool) -> dict[str, Any]:
        fields, workers = super().job_fields(context, plan, dry), plan.node.workers or 1
        # On this machine, one worker has all the cores or devices already.
        if workers > 1 and self.cluster_for(context, plan.node).has_queue:
            fields["placement"] = fields["placement"].replace(tasks=workers)
        return fields

    def expected_metrics(self, node: Evaluate) -> list[str]:
        expected = []
        for split, settings in node.sets.items():
            kind, scope = split.partition(".")[0], f"eval/{split.replace('.', '/')}"
            if kind == "benchmarks" or getattr(settings, "function", None):
                expected.append(f"{scope}/...")
                continue
            group = "/".join(scope.split("/")[:3]) if kind == "tasks" else scope
            for prefix in sorted({scope, group}):
                expected += [f"{prefix}/{metric}" for metric in _METRICS.get(kind, ())]
            if kind == "answers" and settings.count > 1:
                expected += [f"{scope}/{metric}" for metric in settings.metrics_over_samples]
        return expected

    def output_path(self, resolver: Resolver, reading: Reading) -> str:
        """Return the model that the evaluation has scored, where a model is asked for."""
        if reading.use not in (Use.MODEL, Use.RUN):
            return super().output_path(resolver, reading)
        plan = resolver.plans.get(reading.name)
        if plan and plan.passes_on:
            plan = resolver.plans.get(plan.passes_on[0])
        # The evaluation's record may name another run that produced the same model.
        spec = plan.node.to_dict() if plan and plan.node.has_job else reading.record["spec"]
        path, takes_checkpoint = (
            relocated(spec["model"], resolver.context.store),
            reading.setting == "model",
        )
        if reading.use is Use.RUN and path.endswith("/hf"):
            return path.removesuffix("/hf")
        if (
            (checkpoint := checkpoint_at(path))
            and reading.use is Use.MODEL
            and not takes_checkpoint
        ):
            folder, step = checkpoint
            run = folder.record()
            if (export := export_name(step, run["steps"])) in run["exports"]:
                path = str(folder.location / export)
        if reading.use is Use.RUN or (checkpoint_at(path) and not takes_checkpoint):
            raise InputError(
                f"{reading.reader}: {reading.setting} cannot take {path}, which {reading.name} has "
                "scored. Have it score a finished run, or a step that the run exports."
            )
        return f"{path}/{reading.part}".rstrip("/")

    def check_inputs(self, nodes: Sequence[Evaluate], may_download: bool) -> None:
        from pinfold.nodes.evaluate.plan.set_checks import check_sets  # It imports NumPy.

        for node in nodes:
            check_sets(node, may_download)


def _require_lm_eval(node: Artifact) -> None:
    if not importlib.util.find_spec("lm_eval"):
        raise InputError(
            f"{node.name} needs lm_eval. Add pinfold[benchmarks] to the dependencies, and run "
            "`uv run pinfold lock`."
        )


def _benchmark_digests(node: Evaluate, hasher: InputHasher) -> dict[str, str]:
    paths = {f"benchmarks.{name}": path for name, path in (node.benchmarks or {}).items()}
    for setting, path in paths.items():
        if not why_missing(path) and not (Location.parse(path) / BENCHMARK_FILE).exists():
            raise InputError(f"{node.name}: {setting} must be a pinfold.Benchmark, not {path}.")
    return {setting: hasher.input_digest(path) for setting, path in paths.items()}
