"""Planning a map: listing the shards that it has to make, and sizing its job for them."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pinfold.data.shards.shelf import ListedSource, Shelf, still_to_do
from pinfold.data.sources.files import names_digest, relative_names
from pinfold.data.sources.parts import checked_parts
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import cluster_for
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.hashing import InputHasher
from pinfold.graph.planning.plans import AnyPlan, Plan, Reading
from pinfold.graph.planning.resolver import Resolver
from pinfold.machine import usable_cores
from pinfold.nodes.evaluate.plan.model_nodes import ModelNodeKind
from pinfold.nodes.evaluate.plan.models import locate
from pinfold.nodes.function.plan import FunctionKind
from pinfold.nodes.map.spec import Map, Sample, ShardJob
from pinfold.project.ids.identity import map_key
from pinfold.project.ids.imports import Code
from pinfold.project.programs.environments import read_lock_of
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import InputError
from pinfold.spec.job import Job
from pinfold.spec.paths import why_missing
from pinfold.store.objects import put_object

_DEFAULT_ARRAY_TASKS = 16


class MapKind[N: Map](FunctionKind[N]):
    def settle(
        self, context: LaunchContext, hasher: InputHasher, node: N
    ) -> tuple[N, dict[str, str]]:
        node, inputs = super().settle(context, hasher, node)
        if node.batches and node.environment:
            locked = read_lock_of(context.project.folder, node.environment).versions
            if "pyarrow" not in locked:
                raise InputError(
                    f"{node.name} has batches, so its environment needs pyarrow. Add it under "
                    f"[tool.pinfold.environments.{node.environment}], and lock again."
                )
        # The output has a file for each source file, so those files' names are in the id.
        if not why_missing(node.source.path):
            inputs["names"] = names_digest(node.source)
        return node, inputs

    def code_of(self, node: N, components: Iterable[str] | None = None) -> Code:
        # The work reads the rows and writes the results, so it decides the output too.
        code = super().code_of(node, components)
        return dataclasses.replace(code, computing=(*code.computing, node.work))

    def output_path(self, resolver: Resolver, reading: Reading) -> str:
        outputs = reading.record["spec"].get("outputs")
        if outputs and reading.is_source and not reading.part:
            raise InputError(
                f"{reading.reader}: {reading.setting} would mix all the outputs of {reading.name}. "
                f'Choose one, as in {reading.name} / "{outputs[0]}".'
            )
        return super().output_path(resolver, reading)

    def make_job(
        self,
        context: LaunchContext,
        plan: Plan[N],
        options: LaunchOptions | None = None,
        dry: bool = False,
    ) -> Job:
        fields = self.job_fields(context, plan, dry)
        list_shards = functools.partial(_list_shards, context, plan)
        return ShardJob(
            action=plan.node.action, **with_shards(context, plan, fields, list_shards, dry)
        )


class SampleKind(ModelNodeKind[Sample], MapKind[Sample]):
    def plan_artifact(
        self, context: LaunchContext, hasher: InputHasher, node: Sample
    ) -> Plan[Sample]:
        node, inputs = self.settle(context, hasher, node)
        model = locate(context, node)
        node = node.replace(model=model.path, engine=model.runtime)
        # A repeated prompt's draws follow from all the rows before it, so a shard suits only this
        # very source. The journal has what another source can use again.
        inputs |= {"model": model.digest, "whole_source": inputs["source"]}
        code = self.code_of(node, [*node.components, *model.components])
        plan = self.identified(context, hasher, node, inputs, code)
        return dataclasses.replace(plan, header=model.header)

    def check_inputs(self, nodes: Sequence[Sample], may_download: bool) -> None:
        from pinfold.nodes.evaluate.plan.set_checks import check_prompts  # It imports NumPy.

        for node in nodes:
            check_prompts(node, may_download)


def with_shards(
    context: LaunchContext,
    plan: AnyPlan,
    fields: dict[str, Any],
    list_shards: Callable[[int], dict[str, ListedSource]],
    dry: bool,
) -> dict[str, Any]:
    """Add the fields of a `ShardJob` to a job's. `list_shards` takes the number of workers.

    With `dry`, nothing is listed, and the job is as large as it could be.
    """
    cluster, resources = cluster_for(context, plan.node), plan.node.resources
    tasks = (cluster.map_workers or _DEFAULT_ARRAY_TASKS) if cluster.has_queue else None
    workers = 1 if plan.node.wants_accelerator else _processes(cluster, resources.cpus)
    if isinstance(plan.node, Sample) and (cluster.has_queue or not cluster.map_workers):
        workers = 1  # An engine uses all cores, and each process would hold a copy of the model.
    listed = {} if dry else list_shards(workers * (tasks or 1))
    if listed:
        shards = max(len(source["todo"]["shards"]) for source in listed.values())
        tasks = tasks and max(1, min(tasks, shards))
        workers = workers if tasks else max(1, min(workers, shards))
    elif not dry:
        tasks = tasks and 1
    sha256 = put_object(None if dry else plan.folder.store, json.dumps(listed).encode())
    closure = fields["header"]["closure"] | {"shards": {"list": sha256}}
    return fields | {
        "artifact": plan.node,
        "header": fields["header"] | {"closure": closure},
        "placement": fields["placement"].replace(tasks=tasks),
        "workers": workers,
    }


def _processes(cluster: Cluster, asked: int | None) -> int:
    if cluster.has_queue:
        return cluster.cpus or 1
    return cluster.map_workers or asked or usable_cores()


def _list_shards(context: LaunchContext, plan: AnyPlan, workers: int) -> dict[str, ListedSource]:
    node = plan.node
    parts = checked_parts(node.source, plan.inputs["source"], node.split, node.part_bytes)
    held = Shelf(context.store.shared_cache / "maps" / map_key(node, plan.inputs)).find(parts)
    source: ListedSource = {
        "parts": [part.to_list() for part in parts],
        "todo": still_to_do(parts, held, workers).to_dict(),
        "names": relative_names([part.file for part in parts if not part.start]),
    }
    return {"source": source}
