"""How a training run is planned, checked and started."""

import dataclasses
from collections.abc import Sequence
from typing import cast

from pinfold.analysis.runs import describe_run
from pinfold.analysis.summary import NodeSummary
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.graph.context import LaunchContext
from pinfold.graph.describing import header_to_show
from pinfold.graph.kind import JobKind
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.id_changes import History
from pinfold.graph.planning.plans import Plan, Problems, Reading, Waiting
from pinfold.graph.planning.resolver import Resolver
from pinfold.models.trials import lacks_inputs
from pinfold.nodes.train.plan.branches import check_steps_read
from pinfold.nodes.train.plan.cost import cost_of, unknown_cost
from pinfold.nodes.train.plan.jobs import export_after, lacking_exports, run_job
from pinfold.nodes.train.plan.lineage import check_shape
from pinfold.nodes.train.plan.overlap import can_overlap_export
from pinfold.nodes.train.plan.placement import cluster_of, sized_for
from pinfold.nodes.train.plan.planning import RunPlanner
from pinfold.nodes.train.plan.plans import RunPlan, runs_among
from pinfold.nodes.train.plan.pretrained import UNKNOWN_SHAPE, with_real_shape
from pinfold.nodes.train.plan.refusals import (
    check_local_models,
    doubts_about,
    faults_of,
    refuse_idle_hooks,
)
from pinfold.nodes.train.plan.reuse import advice_after_change, reuse, with_stand_in
from pinfold.nodes.train.plan.starting import check_resumable, prepare_data
from pinfold.nodes.train.plan.teacher import check_coming_teacher
from pinfold.nodes.train.plan.tokenizing import TokensPlan
from pinfold.nodes.train.plan.winners import check_goes_on
from pinfold.nodes.train.spec.job import RunJob
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.base import objective_of
from pinfold.preflight.checks import tracker_problems
from pinfold.preflight.fitting import fit
from pinfold.preflight.forecast import Forecast
from pinfold.preflight.hardware import hardware_of
from pinfold.project.ids.closure import store_declared_inputs, store_source
from pinfold.project.ids.differences import Difference
from pinfold.project.ids.identity import recipe_id
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Use
from pinfold.spec.job import Job
from pinfold.spec.node import needs_of, split_reference
from pinfold.spec.paths import is_url
from pinfold.store.damage import export_faults
from pinfold.store.objects import put_object
from pinfold.store.outputs import relocated
from pinfold.store.records import Closure, KindHeader, Record
from pinfold.store.runs import FINAL_STATES, NodeFolder, Status, Store, folder_of

_ANY_LENGTH = 10**9
"""The number of steps that is assumed to check a run of unknown length against the hardware."""
_SET_METRICS = {
    "texts": ("loss", "loss_with_padding"),
    "tasks": ("accuracy", "accuracy_per_token", "loss"),
}


class RunKind(JobKind[Run]):
    verb = "train"

    def plan(self, resolver: Resolver, name: str, node: Run, reusing: History | None) -> Plan[Run]:
        run = resolver.with_inputs(name, node)
        check_goes_on(resolver, name)
        if assumed := resolver.graph.assumed_shapes.get(name):
            run = with_real_shape(run, assumed)
        plan = _planner(resolver).plan(run)
        if isinstance(plan, TokensPlan):
            return dataclasses.replace(
                resolver.as_waiting(name),
                waits_for=(plan.node.name,),
                stand_in=plan.run.override({"train.steps": _ANY_LENGTH}),
                preparation=plan,
            )
        needed_steps = tuple(resolver.graph.needed_steps.get(name, ()))
        plan = dataclasses.replace(plan, needed_steps=needed_steps)
        if resolver.reads_store:
            plan = with_stand_in(plan)
            if reusing and reuse(plan, reusing.runs):
                plan = with_stand_in(plan)
        return plan

    def preview(self, resolver: Resolver, name: str, waiting: Waiting[Run]) -> Waiting[Run]:
        run, graph = waiting.node, resolver.graph
        if waiting.waits_for:
            check_steps_read(resolver, run)
            check_goes_on(resolver, name, is_early=True)
        if run.distill:
            needs = needs_of(run)
            runs = {n: resolver.hasher.anchored(r) for n, r in graph.nodes.items() if n in needs}
            check_coming_teacher(resolver.hasher.anchored(run), runs)
        preview = resolver.previews[name] = _planner(resolver).preview(run)
        is_unknown = graph.assumed_shapes.get(name) == UNKNOWN_SHAPE.resolved()
        if is_unknown or lacks_inputs(run, "jax", "optimizer"):
            return waiting
        parent_name = split_reference(run.references.get("train.init.run", ""))[0]
        parent = graph.nodes.get(parent_name)
        if isinstance(parent, Run) and parent_name not in graph.assumed_shapes:
            check_shape(run, parent.model.resolved().to_dict(), parent_name)
        endless = resolver.hasher.anchored(run).override({"train.steps": _ANY_LENGTH})
        stand_in = preview.run if preview else endless
        return dataclasses.replace(waiting, preview=preview, stand_in=stand_in)

    def expected_metrics(self, node: Run) -> list[str] | None:
        if node.torch or node.loss:
            return None
        expected = objective_of(node).metrics()
        for split in node.data.sources:
            kind, _, name = split.partition(".")
            for scope in {name, name.partition("/")[0]}:
                expected += [
                    f"eval/{kind}/{scope}/{metric}" for metric in _SET_METRICS.get(kind, ())
                ]
        return expected

    def describe(self, context: LaunchContext, plan: Plan[Run], status: Status) -> NodeSummary:
        header = header_to_show(context, plan, status)
        if isinstance(plan, RunPlan):
            return describe_run(header, plan.folder, status) | {"reused_for": plan.reused_for}
        sizes = _sizes_of(plan.sized) if plan.sized and not plan.known else {}
        return describe_run({**header, **sizes}, plan.folder, status)

    def forecast(self, context: LaunchContext, plan: Plan[Run], exact: bool) -> Forecast:
        if exact and plan.node.traits.compiler != "xla":
            raise InputError(
                "--exact asks XLA, which torch does not use. `benchmark` measures memory."
            )
        if exact and plan.node.procedure:
            raise InputError(
                "--exact compiles one step, and those of RL and distillation have no fixed shape. "
                "`benchmark` measures memory."
            )
        if not plan.sized:
            return unknown_cost()
        tokens = plan.known.tokens if isinstance(plan.known, RunPlan) else None
        return cost_of(context, plan.sized, tokens, exact)

    def from_record(self, node: Run, folder: NodeFolder, record: Record) -> RunPlan:
        paths = {setting: relocated(path, folder.store) for setting, path in node.locations.items()}
        return RunPlan(
            node=node.with_paths(paths),
            id=folder.location.name,
            folder=folder,
            inputs=record["inputs"],
            tokens=record["tokens"],
        )

    def header(self, plan: Plan[Run]) -> KindHeader:
        plan, run = cast(RunPlan, plan), plan.node
        header: KindHeader = {
            **_sizes_of(run),
            "flops_per_token": run.flops_per_token,
            "steps": run.train.total_steps,
            "tokens": plan.tokens,
            "recipe": recipe_id(run, plan.inputs),
            "lineage": plan.parent.describe() if plan.parent else None,
        }
        return header | {"milestones": run.milestones} if run.milestones else header

    def has_ended(self, folder: NodeFolder, status: Status) -> bool:
        return status.state in FINAL_STATES

    def is_intact(self, folder: NodeFolder, record: Record) -> bool:
        if record["spec"]["model"].get("architecture") == "custom":
            return bool(folder.checkpoints.steps())
        return "hf" in record["exports"] and not export_faults(folder, record, "hf")

    def output_path(self, resolver: Resolver, reading: Reading) -> str:
        """Return a path within an export, or within a custom model's last checkpoint."""
        folder, exports, part = reading.folder, reading.record["exports"], reading.part
        if reading.use is Use.RUN:
            return str(folder.location)
        first, _, rest = part.partition("/")
        if first in exports:
            root, part = folder.location / first, rest
        elif "hf" in exports:
            root = folder.location / "hf"
        else:
            root = folder.checkpoints.at(folder.checkpoints.choose(None))
        return reading.within(root, part, root.paths() if part else [])

    def load_code(self, context: LaunchContext, nodes: Sequence[Run]) -> None:
        for torch in {run.torch.task: run.torch for run in nodes if run.torch}.values():
            refuse_idle_hooks(context, torch)
        for run in nodes:
            objective_of(run)

    def check_inputs(self, nodes: Sequence[Run], may_download: bool) -> None:
        if not may_download:  # A launch checks them all in `prepare`.
            check_local_models(nodes)

    def problems(self, context: LaunchContext, node: Run) -> Problems:
        fitted = fit(node, hardware_of(self.cluster_for(context, node), node))
        return Problems(doubts_about(context, fitted), faults_of(context, fitted))

    def launch_problems(self, context: LaunchContext, node: Run) -> list[str]:
        return list(tracker_problems(node, context.cluster))

    def advice(
        self,
        context: LaunchContext,
        plan: Plan[Run],
        earlier: Record,
        changes: Sequence[Difference],
    ) -> list[str]:
        return advice_after_change(context.store, cast(RunPlan, plan), earlier, changes)

    def is_unfinished(self, plan: Plan[Run], options: LaunchOptions) -> bool:
        rewinds = options.step_of(plan.node) is not None
        return rewinds or plan.provisional or super().is_unfinished(plan, options)

    def check_start(self, plan: Plan[Run], options: LaunchOptions) -> None:
        check_resumable(cast(RunPlan, plan), options.step_of(plan.node))

    def prepare(
        self, context: LaunchContext, plans: Sequence[Plan[Run]], options: LaunchOptions
    ) -> None:
        prepare_data(context, runs_among(plans), options)

    def cluster_for(self, context: LaunchContext, node: Run) -> Cluster:
        return context.cluster if context.has_fixed_nodes else sized_for(context.cluster, node)

    def cluster_of(self, context: LaunchContext, job: Job) -> Cluster:
        return cluster_of(context.cluster, cast(RunJob, job))

    def store_inputs(self, store: Store | None, node: Run, secrets: dict[str, str]) -> Closure:
        path, sources = node.data.tokenizer, node.data.sources
        # Without a store the job is only being shown, so nothing is downloaded.
        files = {} if not path or (store is None and is_url(path)) else Tokenizer.load(path).files
        return {
            "tokenizer": {name: put_object(store, content) for name, content in files.items()},
            **{split: store_source(store, source, secrets) for split, source in sources.items()},
            **store_declared_inputs(store, node, secrets),
        }

    def make_job(
        self,
        context: LaunchContext,
        plan: Plan[Run],
        options: LaunchOptions | None = None,
        dry: bool = False,
    ) -> Job:
        asked = {"step": options.step_of(plan.node), "stop_at": options.stop_at} if options else {}
        return run_job(context, cast(RunPlan, plan), dry, **asked)

    def protect_inputs(self, plan: Plan[Run]) -> None:
        if parent := cast(RunPlan, plan).parent:
            parent.protect(plan.id)

    def repairs(self, context: LaunchContext, plan: Plan[Run]) -> list[Job]:
        plan = cast(RunPlan, plan)
        return [
            run_job(context, plan, action="export", step=step) for step in lacking_exports(plan)
        ]

    def follow_up(self, job: Job) -> Job | None:
        record = folder_of(job).status().record if job.has_follow_up else None
        lacks_export = record and record["state"] == "done" and "hf" not in record["exports"]
        return export_after(cast(RunJob, job)) if lacks_export else None

    def can_overlap(self, cluster: Cluster, ending: Job, phase: str, waiting: Job) -> bool:
        return phase == "exporting" and can_overlap_export(cluster, ending, waiting)


def _planner(resolver: Resolver) -> RunPlanner:
    return RunPlanner(resolver.context, resolver.hasher, resolver.reads_store)


def _sizes_of(run: Run) -> KindHeader:
    return {
        "parameters": run.parameters,
        "trained_parameters": run.trained_parameters,
        "non_embedding_parameters": run.non_embedding_parameters,
    }
