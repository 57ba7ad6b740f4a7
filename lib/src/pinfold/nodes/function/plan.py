"""Planning an artifact, and making its job. Every kind that a function builds extends this."""

import dataclasses
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pinfold.analysis.artifacts import describe_artifact
from pinfold.analysis.summary import NodeSummary
from pinfold.graph.context import LaunchContext
from pinfold.graph.describing import header_to_show
from pinfold.graph.kind import JobKind
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.hashing import InputHasher, absolute
from pinfold.graph.planning.id_changes import History
from pinfold.graph.planning.plans import Plan, Problems, Reading, Waiting
from pinfold.graph.planning.resolver import Resolver
from pinfold.graph.scheduling.jobs import job_fields, preloadable
from pinfold.nodes.function.spec import Artifact, ArtifactJob
from pinfold.preflight.checks import missing_inputs, storage_problems
from pinfold.preflight.forecast import Forecast
from pinfold.project.ids.closure import store_declared_inputs, store_source
from pinfold.project.ids.identity import node_id
from pinfold.project.ids.imports import Code
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import InputError, warn_once
from pinfold.spec.field_types import Use
from pinfold.spec.job import Job
from pinfold.spec.paths import is_url, why_missing
from pinfold.store.documents import digest
from pinfold.store.outputs import STRAY, is_built, is_freed, output_faults, output_files
from pinfold.store.records import Closure, KindHeader, Record
from pinfold.store.runs import NodeFolder, Status, Store

_log = logging.getLogger(__name__)

_RUNNER = ("pinfold.runner.__main__", "pinfold.runner.calling", "pinfold.runner.links")


class FunctionKind[N: Artifact](JobKind[N]):
    verb = "build"

    def plan(self, resolver: Resolver, name: str, node: N, reusing: History | None) -> Plan[N]:
        return self.plan_artifact(
            resolver.context, resolver.hasher, resolver.with_inputs(name, node)
        )

    def preview(self, resolver: Resolver, name: str, waiting: Waiting[N]) -> Waiting[N]:
        preview = self.plan_artifact(resolver.context, resolver.hasher, waiting.node)
        resolver.previews[name] = preview
        return dataclasses.replace(waiting, preview=preview, stand_in=preview.node)

    def plan_artifact(self, context: LaunchContext, hasher: InputHasher, node: N) -> Plan[N]:
        """Plan an artifact. A reference that is still in it makes its id provisional."""
        node, inputs = self.settle(context, hasher, node)
        return self.identified(context, hasher, node, inputs, self.code_of(node))

    def settle(
        self, context: LaunchContext, hasher: InputHasher, node: N
    ) -> tuple[N, dict[str, str]]:
        """Return the node with absolute paths and checked options, and its inputs' hashes."""
        node = hasher.anchored(node)
        _warn_of_paths(node, context.project.folder)
        # The packages of an accelerator or a second environment are installed only where it runs.
        is_installed_here = not (node.resources.accelerator or node.environment)
        options = hasher.checked_options(node.call, must_import=is_installed_here)
        node = node.replace(options=options)
        inputs = hasher.of_declarations(node)
        for setting, source in node.sources.items():
            try:
                # A declared digest is checked when the node's job is made, or by its worker.
                declared = is_url(source.path) and source.sha256
                inputs[setting] = declared or hasher.source_digest(source) or digest(source.path)
            except InputError as error:
                raise InputError(f"The {setting} of {node.name}: {error}") from None
        return node, inputs

    def code_of(self, node: N, components: Iterable[str] | None = None) -> Code:
        """Return the entry points of a node's code, or of only these of its components."""
        # A subclass's settings decide what its function is given.
        settings = () if type(node) is Artifact else (type(node).__module__,)
        return Code(
            (*_RUNNER, *settings, *(node.components if components is None else components)),
            node.work,
            uses_accelerator=node.wants_accelerator,
            uses_network=any(section.network for section in node.declarations.values()),
            environment=node.environment,
        )

    def identified(
        self,
        context: LaunchContext,
        hasher: InputHasher,
        node: N,
        inputs: dict[str, str],
        code: Code,
    ) -> Plan[N]:
        """Return the plan of a settled node, whose id has these inputs and this code."""
        imports = context.imports.find(code)
        inputs = inputs | hasher.of_code(imports)
        for setting, path in node.locations.items():
            # A path is not in the id, so the content of every one that a kind adds must be.
            if not (setting in inputs or node.is_source_path(setting)):
                inputs[setting] = hasher.input_digest(path)
        artifact_id = node_id(node, inputs)
        return Plan(
            node=node,
            id=artifact_id,
            folder=context.store.artifacts.run(artifact_id),
            inputs=inputs,
            provisional=any(map(why_missing, node.locations.values())),
            imports=imports,
        )

    def describe(self, context: LaunchContext, plan: Plan[N], status: Status) -> NodeSummary:
        header = {**header_to_show(context, plan, status), **plan.header}
        if isinstance(plan, Waiting):
            header.pop("scored", None)  # Its model has yet to be made.
        return describe_artifact(header, plan.folder, status)

    def forecast(self, context: LaunchContext, plan: Plan[N], exact: bool) -> Forecast:
        doubts, faults = self.problems(context, plan.sized) if plan.sized else ([], [])
        return {"problems": doubts + faults}

    def from_record(self, node: N, folder: NodeFolder, record: Record) -> Plan[N]:
        return Plan(node=node, id=folder.location.name, folder=folder, inputs=record["inputs"])

    def header(self, plan: Plan[N]) -> KindHeader:
        return {"kind": "artifact", **plan.header}

    def has_ended(self, folder: NodeFolder, status: Status) -> bool:
        return is_built(folder, status.record)

    def is_intact(self, folder: NodeFolder, record: Record) -> bool:
        return not output_faults(folder, record)

    def output_path(self, resolver: Resolver, reading: Reading) -> str:
        if reading.use is Use.RUN:  # The reading node reports that this is not a run.
            return str(reading.folder.location)
        files = output_files(reading.folder, reading.record)
        return reading.within(reading.folder.output, reading.part, files)

    def problems(self, context: LaunchContext, node: N) -> Problems:
        cluster = self.cluster_for(context, node)
        faults = [*missing_inputs(node), *storage_problems(node, cluster, context.store)]
        return Problems(list(cluster.capacity_problems()), faults)

    def check_start(self, plan: Plan[N], options: LaunchOptions) -> None:
        record = plan.folder.read_record()  # Raises if it is damaged, or from a newer harness.
        faults = output_faults(plan.folder, record) if record and record["state"] == "done" else []
        for fault in faults:
            if fault.why == STRAY:
                raise InputError(
                    f"{fault} Move it away: building {plan.node.name} would delete it."
                )
        if faults and not is_freed(plan.folder):
            _log.warning("warning: %s It is made again.", faults[0])

    def cluster_for(self, context: LaunchContext, node: N) -> Cluster:
        try:
            sized = context.cluster.for_function(node.resources, node.uses_a_model)
        except InputError as error:
            raise InputError(f"The resources of {node.name}: {error}") from None
        if sized.node_count > 1:
            raise InputError(f"{node.name} runs on one host, and {sized.accelerator} has several.")
        return sized

    def store_inputs(self, store: Store | None, node: N, secrets: dict[str, str]) -> Closure:
        sources = {
            setting: store_source(store, source, secrets, keeps_names=True)
            for setting, source in node.sources.items()
        }
        return store_declared_inputs(store, node, secrets) | sources

    def make_job(
        self,
        context: LaunchContext,
        plan: Plan[N],
        options: LaunchOptions | None = None,
        dry: bool = False,
    ) -> Job:
        return ArtifactJob(artifact=plan.node, **self.job_fields(context, plan, dry))

    def job_fields(self, context: LaunchContext, plan: Plan[N], dry: bool) -> dict[str, Any]:
        engine = plan.node.get("engine") if plan.node.uses_a_model else None
        modules = preloadable([engine]) if engine else []
        return job_fields(context, plan, dry) | {"framework_modules": modules}


def _warn_of_paths(artifact: Artifact, folder: Path) -> None:
    """Warn of undeclared paths while planning, since the guard acts only once the job runs."""
    for name, value in (artifact.options or {}).items():
        is_absolute = isinstance(value, str) and value.startswith(("/", "~")) and len(value) > 1
        if is_absolute and os.path.exists(absolute(value, folder)):
            warn_once(
                f"The option {name} of {artifact.name} is a path, which the function will not be "
                "allowed to read. If it must, move the path to inputs."
            )
