"""Reading a cluster profile, and what follows from it for a job."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path

from pinfold.backends import BACKENDS, cluster_from, profile_of
from pinfold.project.packages.cache import PackageCache
from pinfold.project.project import parse_toml, read_text, shipped_profiles
from pinfold.spec.accelerators import Platform
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.job import NEVER_FORWARDED, TUNING_VARIABLES, Placement
from pinfold.spec.node import Node
from pinfold.spec.paths import is_url
from pinfold.spec.secrets import holds_secret, is_secret_name, password_in
from pinfold.store import s3
from pinfold.store.credentials import credentials_problem
from pinfold.store.location import Location
from pinfold.store.outages import DEADLINE_VARIABLE, PATIENCE_VARIABLE
from pinfold.store.runs import Store

_WANDB_SETTINGS = ("WANDB_PROJECT", "WANDB_ENTITY", "WANDB_MODE", "WANDB_BASE_URL")
_S3_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def load_cluster(name: str, near: Path, changes: Mapping[str, object] | None = None) -> Cluster:
    """Load a profile from a file, or by name from `shared/clusters/`.

    Outside the monorepo, `local` is built in. The profile's S3 settings take effect at once, for
    every client in this process.
    """
    shipped = shipped_profiles(near)
    file = shipped.get(name.lower()) or Path(os.path.expanduser(name))
    if file.is_file():
        cluster = _read(file)
    elif name == "local":
        cluster = cluster_from({})
    else:
        choices = list_choices(name, sorted({"local", *shipped}))
        raise InputError(f"There is no cluster profile or file {name!r}. {choices}")
    if changes and "iris.region" in changes and "iris" not in cluster.field_types():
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
        cluster = cluster_from({"name": file.stem, **settings})
    except InputError as error:
        stray = settings.keys() - Cluster.field_types().keys()
        known = dict.fromkeys(path for name in BACKENDS for path in profile_of(name).paths())
        nested = [path for path in known if "." in path and path.rpartition(".")[2] in stray]
        hint = f" In a section there is {' and '.join(nested)}." if nested else ""
        raise InputError(f"{file}: {error}{hint}") from None
    paths = {setting: cluster.get(setting) for setting in cluster.local_paths}
    return cluster.override(
        {
            setting: os.path.normpath(file.parent.resolve() / os.path.expanduser(path))
            for setting, path in paths.items()
            if path and not is_url(path)
        }
    )


def package_caches(cluster: Cluster, store: Store) -> list[PackageCache]:
    """Return the profile's package cache, then the store's. Either may be empty.

    A cache that we lack credentials for is left out: `plan` needs none, and `run` asks for them.
    """
    named = [PackageCache.in_store(cluster.packages)] if cluster.packages else []
    caches = [*named, PackageCache(store.packages)]
    return [cache for cache in caches if not credentials_problem(str(cache.folder))]


def forwarded(cluster: Cluster) -> dict[str, str]:
    """Return the profile's environment variables, overridden by the launcher's tuning flags."""
    tuning = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(TUNING_VARIABLES)
        and not (name in (*NEVER_FORWARDED, *cluster.secrets) or is_secret_name(name))
    }
    return {name: str(value) for name, value in (cluster.env or {}).items()} | tuning


def secrets_for(cluster: Cluster, node: Node, store: Store) -> tuple[str, ...]:
    """Return the names of the profile's secrets, and of those that the node needs and we have."""
    if not cluster.sends_secrets:  # The worker checks that the cluster has given it these.
        return tuple(dict.fromkeys([*cluster.secrets, *declared_secrets(cluster, node)]))
    installs_from_s3 = cluster.installs and (cluster.packages or "").startswith("s3://")
    implied = [*_S3_KEYS] if uses_s3(node, store) or installs_from_s3 else []
    if any(path.startswith("hf://") for path in _paths(node)):
        implied.append("HF_TOKEN")
        if not cluster.sees_local_files:
            _take_up_hub_login()
    implied += ["WANDB_API_KEY"] if node.uses_wandb else []
    implied += declared_secrets(cluster, node)
    return tuple(dict.fromkeys([*cluster.secrets, *filter(os.environ.get, implied)]))


def declared_secrets(cluster: Cluster, node: Node) -> list[str]:
    """Return the names of the secrets among the variables that a node's functions declare."""
    return [
        name
        for section in node.declarations.values()
        for name in section.env or ()
        if name in cluster.secrets or holds_secret(name) or password_in(os.environ.get(name, ""))
    ]


def _take_up_hub_login() -> None:
    """Copy the token of `hf auth login` from its file to HF_TOKEN: secrets travel as variables."""
    import huggingface_hub

    if token := huggingface_hub.get_token():
        os.environ["HF_TOKEN"] = token


def uses_s3(node: Node, store: Store) -> bool:
    return any(path.startswith("s3://") for path in [str(store.location), *_paths(node)])


def _paths(node: Node) -> list[str]:
    """Return the paths that a worker reads in place."""
    return [path for setting, path in node.locations.items() if setting != "data.tokenizer"]


def shared_cache_of(cluster: Cluster, store: Store) -> Location | None:
    """Return where tokens are kept, or None for this machine's cache, which all stores share."""
    return store.shared_cache if cluster.has_queue or not store.location.local else None


def placement_for(
    cluster: Cluster, node: Node, store: Store, platform: Platform | None = None
) -> Placement:
    """Return where a node's job goes. `platform` defaults to that of the cluster's accelerator."""
    environment, shared = forwarded(cluster), shared_cache_of(cluster, store)
    placement = Placement(
        cluster=cluster.name,
        nodes=cluster.node_count,
        gang=uuid.uuid4().hex,
        shared_cache=str(shared) if shared else None,
    )
    platform = platform or (cluster.device.platform if cluster.device else "cpu")
    if not node.wants_accelerator:
        environment["CUDA_VISIBLE_DEVICES"] = ""
        placement = placement.replace(platform="cpu")
    if not cluster.has_queue:
        return placement.replace(environment=environment)
    wanted = [PATIENCE_VARIABLE, DEADLINE_VARIABLE, *(_WANDB_SETTINGS if node.uses_wandb else ())]
    environment |= {name: os.environ[name] for name in wanted if name in os.environ}
    environment |= s3.variables(cluster.s3) if uses_s3(node, store) else {}
    if cluster.volume:
        environment.setdefault("JAX_COMPILATION_CACHE_DIR", f"{cluster.volume}/xla")
    device = cluster.device
    return placement.replace(
        platform=platform,
        devices_per_node=device and device.per_node,
        environment=environment,
        retries=cluster.restarts,
    )
