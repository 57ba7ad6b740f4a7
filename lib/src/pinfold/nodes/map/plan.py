"""Listing the shards that a map or a tokenizing job has to make, and sizing the job for them."""

import json
from typing import Any

from pinfold.data.shards.shelf import Shelf, still_to_do
from pinfold.data.sources.files import relative_names
from pinfold.data.sources.parts import checked_parts
from pinfold.data.tokens.corpus import TokenCache
from pinfold.graph.planning.plans import ArtifactPlan, TokensPlan
from pinfold.graph.site import Site
from pinfold.machine import usable_cores
from pinfold.objectives import objective_of
from pinfold.project.ids.identity import map_key
from pinfold.spec.cluster import Cluster
from pinfold.spec.job import ShardJob
from pinfold.store.documents import Document
from pinfold.store.objects import put_object

_USUAL_TASKS = 16


def shard_job(site: Site, plan: ArtifactPlan, dry: bool, **shared: Any) -> ShardJob:
    """With `dry`, nothing is listed, and the job is as large as it could be."""
    cluster, resources = site.cluster_for(plan.node), plan.node.resources
    tasks = (cluster.map_workers or _USUAL_TASKS) if cluster.has_queue else None
    workers = 1 if plan.node.wants_accelerator else _processes(cluster, resources.cpus)
    listed = {} if dry else _list_shards(site, plan, workers * (tasks or 1))
    if listed:
        shards = max(len(one["todo"]["shards"]) for one in listed.values())
        tasks = tasks and max(1, min(tasks, shards))
        workers = workers if tasks else max(1, min(workers, shards))
    elif not dry:
        tasks = tasks and 1
    sha256 = put_object(None if dry else plan.folder.store, json.dumps(listed).encode())
    header = shared["header"] | {
        "closure": shared["header"]["closure"] | {"shards": {"list": sha256}}
    }
    shared |= {"header": header, "placement": shared["placement"].replace(tasks=tasks)}
    if isinstance(plan, TokensPlan):
        shared |= {"action": "tokenize", "run": plan.run}
    else:
        shared |= {"action": plan.node.action}
    return ShardJob(artifact=plan.node, workers=workers, **shared)


def _processes(cluster: Cluster, asked: int | None) -> int:
    if cluster.has_queue:
        return cluster.cpus or 1
    return cluster.map_workers or asked or usable_cores()


def _list_shards(site: Site, plan: ArtifactPlan, workers: int) -> Document:
    home, listed = site.store.shared_cache, {}
    if not isinstance(plan, TokensPlan):
        how = map(plan.node.get, ("split", "part_bytes"))
        parts = checked_parts(plan.node.sources["source"], plan.inputs["source"], *how)
        held = Shelf(home / "maps" / map_key(plan.node.to_dict(), plan.inputs)).find(parts)
        names = relative_names([part.file for part in parts if not part.start])
        todo = still_to_do(parts, held, workers)
        return {
            "source": {
                "parts": [p.to_list() for p in parts],
                "todo": todo.to_dict(),
                "names": names,
            }
        }
    objective = objective_of(plan.run, TokenCache(home))
    for split in objective.sharded_splits:
        source, recipe = plan.run.data.sources[split], objective.recipe_for(split)
        parts = checked_parts(source, plan.inputs[split], part_bytes=recipe.part_bytes)
        most = source.max_tokens if split in objective.text_splits else None
        todo = still_to_do(parts, recipe.shelf.find(parts), workers, recipe.least_bytes, most)
        listed[split] = {"parts": [part.to_list() for part in parts], "todo": todo.to_dict()}
    return listed
