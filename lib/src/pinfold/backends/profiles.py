"""Reading a cluster profile, and what follows from it for a job."""

import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path

from pinfold.preflight.hardware import hardware_of
from pinfold.project.packages.cache import PackageCache
from pinfold.project.project import parse_toml, read_text, shipped_profiles
from pinfold.spec.accelerators import Platform
from pinfold.spec.artifact import Artifact
from pinfold.spec.cluster import NEVER_FORWARDED, Cluster
from pinfold.spec.data import is_url
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.job import TUNING_VARIABLES, Placement
from pinfold.spec.run import Run
from pinfold.spec.schedulers import VOLUME_PATH
from pinfold.spec.secrets import is_secret_name
from pinfold.store import s3
from pinfold.store.credentials import credentials_problem
from pinfold.store.outages import PATIENCE_VARIABLE
from pinfold.store.runs import Store

_PATHS = ("store", "packages", "iris.config", "slurm.folder")
_WANDB_SETTINGS = ("WANDB_PROJECT", "WANDB_ENTITY", "WANDB_MODE", "WANDB_BASE_URL")
_S3_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_FUNCTION_CPUS, _FUNCTION_GIB = 2, 8.0
"""The most that a function gets of the profile's, unless it asks."""
_HOLDS_GPUS = re.compile(r"--(\w+-per-)?gpu|--exclusive|--tres-")


def load_cluster(name: str, near: Path, changes: Mapping[str, object] | None = None) -> Cluster:
    """By file, or by name from `shared/clusters/`. Outside the monorepo, `local` is built in.

    Its S3 settings take effect at once, for every client in this process.
    """
    shipped = shipped_profiles(near)
    file = shipped.get(name.lower()) or Path(os.path.expanduser(name))
    if file.is_file():
        cluster = _read(file)
    elif name == "local":
        cluster = Cluster()
    else:
        choices = list_choices(name, sorted({"local", *shipped}))
        raise InputError(f"There is no cluster profile or file {name!r}. {choices}")
    if changes and "iris.region" in changes and cluster.backend != "iris":
        raise InputError(f"--region is for Iris, not the {cluster.backend} back end. Leave it out.")
    cluster = cluster.override(changes or {})
    if cluster.s3:
        s3.adopt(cluster.s3)
    return cluster


def _read(file: Path) -> Cluster:
    settings = parse_toml(read_text(file), file)
    if not settings:
        raise InputError(
            f'{file} is empty. A profile starts with a line such as backend = "slurm".'
        )
    try:
        cluster = Cluster.from_dict({"name": file.stem, **settings})
    except InputError as error:
        stray = settings.keys() - Cluster.kinds().keys()
        homes = [p for p in Cluster.paths() if "." in p and p.rpartition(".")[2] in stray]
        hint = f" In a section there is {' and '.join(homes)}." * bool(homes)
        raise InputError(f"{file}: {error}{hint}") from None
    paths = {setting: cluster.get(setting) for setting in _PATHS}
    image = cluster.get("slurm.container.image")
    if image and not is_url(image) and image.endswith((".sif", ".sqsh")):
        paths["slurm.container.image"] = image
    return cluster.override(
        {
            setting: os.path.normpath(file.parent.resolve() / os.path.expanduser(path))
            for setting, path in paths.items()
            if path and not is_url(path)
        }
    )


def package_caches(cluster: Cluster, store: Store) -> list[PackageCache]:
    """The profile's, then the one in the runs' own store. Either may be empty.

    One for which we have no credentials is passed over: `plan` needs none, and `run` asks for them.
    """
    named = [PackageCache.in_store(cluster.packages)] if cluster.packages else []
    caches = [*named, PackageCache(store.packages)]
    return [cache for cache in caches if not credentials_problem(str(cache.folder))]


def forwarded(cluster: Cluster) -> dict[str, str]:
    """The profile's variables, under the launcher's own tuning flags."""
    ours = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(TUNING_VARIABLES)
        and not (name in (*NEVER_FORWARDED, *cluster.secrets) or is_secret_name(name))
    }
    return {name: str(value) for name, value in (cluster.env or {}).items()} | ours


def secrets_for(cluster: Cluster, node: Run | Artifact, store: Store) -> tuple[str, ...]:
    """The profile's, and the keys of what the node was asked to use, where we have them."""
    installs_from_s3 = cluster.installs and (cluster.packages or "").startswith("s3://")
    implied = [*_S3_KEYS] if uses_s3(node, store) or installs_from_s3 else []
    implied += ["HF_TOKEN"] if any(path.startswith("hf://") for path in _paths(node)) else []
    implied += ["WANDB_API_KEY"] if _uses_wandb(node) else []
    return tuple(dict.fromkeys([*cluster.secrets, *filter(os.environ.get, implied)]))


def uses_s3(node: Run | Artifact, store: Store) -> bool:
    return any(path.startswith("s3://") for path in [str(store.location), *_paths(node)])


def _uses_wandb(node: Run | Artifact) -> bool:
    return isinstance(node, Run) and "wandb" in node.execution.trackers


def _paths(node: Run | Artifact) -> list[str]:
    """What a worker reads from where it lies."""
    return [path for setting, path in node.locations.items() if setting != "data.tokenizer"]


def sized_for(cluster: Cluster, node: Run | Artifact) -> Cluster:
    """With just the GPUs that the node asks for, in as few hosts as hold them."""
    if isinstance(node, Artifact):
        return _for_function(cluster, node)
    device, wanted = cluster.device, node.execution.devices
    if not (wanted and device) or device.nodes:
        return cluster
    return resized(cluster, -(-wanted // device.per_node), min(wanted, device.per_node))


def _for_function(cluster: Cluster, artifact: Artifact) -> Cluster:
    """One host, with none of what the profile gives to training."""
    if cluster.is_this_machine:
        return resized(cluster, 1, None)
    asked, slurm = artifact.resources, cluster.slurm
    changes: dict[str, object] = {
        "nodes": None,
        "accelerator": asked.accelerator,
        "device_memory_gib": cluster.device_memory_gib if asked.accelerator else None,
        "cpus": asked.cpus or (cluster.cpus and min(cluster.cpus, _FUNCTION_CPUS)),
        "memory_gib": asked.memory_gib
        or (cluster.memory_gib and min(cluster.memory_gib, _FUNCTION_GIB)),
    }
    if slurm:
        changes["slurm.gres"] = None
        changes["slurm.options"] = tuple(o for o in slurm.options if not _HOLDS_GPUS.match(o))
        if not asked.accelerator:
            changes["slurm.partition"] = slurm.cpu_partition or slurm.partition
    try:
        sized = cluster.override(changes)
    except InputError as error:
        raise InputError(f"The resources of {artifact.name}: {error}") from None
    if sized.node_count > 1:
        raise InputError(f"{artifact.name} runs on one host, and {asked.accelerator} has several.")
    return sized


def resized(cluster: Cluster, nodes: int, devices_per_node: int | None) -> Cluster:
    changes: dict[str, object] = {"nodes": nodes} if nodes != cluster.node_count else {}
    if (device := cluster.device) and devices_per_node not in (None, device.per_node):
        changes["accelerator"] = f"{device.kind}:{devices_per_node}"
        if gres := cluster.get("slurm.gres"):
            changes["slurm.gres"] = re.sub(r"(\bgpu[^,]*:)\d+", rf"\g<1>{devices_per_node}", gres)
    return cluster.override(changes)


def placement_for(cluster: Cluster, node: Run | Artifact, store: Store) -> Placement:
    environment = forwarded(cluster)
    placement = Placement(cluster=cluster.name, nodes=cluster.node_count, gang=uuid.uuid4().hex)
    platform: Platform = cluster.device.platform if cluster.device else "cpu"
    if isinstance(node, Run):
        hardware = hardware_of(cluster, node)
        platform = hardware.platform
        if node.torch:
            processes = (hardware.devices or 1) // cluster.node_count
            placement = placement.replace(processes=processes, platform=platform)
    elif not node.resources.accelerator:
        environment["CUDA_VISIBLE_DEVICES"] = ""
        placement = placement.replace(platform="cpu")
    if cluster.backend == "local":
        return placement.replace(environment=environment)
    wanted = [PATIENCE_VARIABLE, *(_WANDB_SETTINGS if _uses_wandb(node) else ())]
    environment |= {name: os.environ[name] for name in wanted if name in os.environ}
    environment |= s3.variables(cluster.s3) if uses_s3(node, store) else {}
    shared_cache = None if store.location.local else str(store.shared_cache)
    if cluster.backend == "modal":
        shared_cache = f"{VOLUME_PATH}/cache"
        environment.setdefault("JAX_COMPILATION_CACHE_DIR", f"{VOLUME_PATH}/xla")
    device = cluster.device
    return placement.replace(
        platform=platform,
        devices_per_node=device and device.per_node,
        environment=environment,
        retries=cluster.restarts,
        shared_cache=shared_cache,
    )
