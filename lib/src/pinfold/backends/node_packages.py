"""How a job's nodes reach the package caches: a page of links, which uv reads by itself.

A node has no Python packages until it has installed them, so on S3 it is uv that signs requests.
"""

import urllib.parse
from dataclasses import dataclass, field
from pathlib import Path

from pinfold.backends.profiles import package_caches
from pinfold.project.audit.secrets import refuse_keys
from pinfold.project.locks.lock import Lock
from pinfold.project.packages.cache import PackageCache, links_page
from pinfold.project.packages.platforms import PLATFORMS
from pinfold.project.project import Project, parse_toml, read_text
from pinfold.spec.cluster import Cluster
from pinfold.spec.paths import is_url
from pinfold.store import s3
from pinfold.store.runs import Store


@dataclass(frozen=True)
class NodePackages:
    page: bytes = b""
    variables: dict[str, str] = field(default_factory=dict)
    """The environment variables with which uv signs its requests. The keys are not among them."""
    folders: tuple[str, ...] = ()
    missing: dict[str, list[str]] = field(default_factory=dict)
    """The packages that the cache lacks, for each Linux machine type as `uname -m` prints it."""

    def is_complete_for(self, machine: str) -> bool:
        """Return whether a node of this machine type finds every package in the cache."""
        return machine in self.missing and not self.missing[machine]


def node_packages(cluster: Cluster, store: Store, lock: Lock, dry: bool) -> NodePackages:
    """Return links into the first cache that has any of the lock. `dry` skips remote caches."""
    for cache in package_caches(cluster, store):
        if _is_in_reach(cache, cluster, dry):
            held = {package: cache.files_of(package) for package in lock.packages}
            if any(held.values()):
                break
    else:
        return NodePackages()
    missing = {
        platform.machine: [
            package.name
            for package in lock.packages
            if platform.needs(package) and not platform.choose(held[package])
        ]
        for platform in PLATFORMS.values()
        if platform.system == "linux"
    }
    files = {file.location: file.hash for by_name in held.values() for file in by_name.values()}
    variables: dict[str, str] = {}
    if folder := cache.folder.local:
        base = folder.as_uri()
    else:
        bucket, _, prefix = cache.folder.path.partition("/")
        endpoint, region = s3.bucket_for_nodes(cluster.s3, bucket)
        base = f"{endpoint}/{urllib.parse.quote(prefix)}"
        variables = {"UV_S3_ENDPOINT_URL": endpoint, "UV_PREVIEW_FEATURES": "s3-endpoint"}
        variables["AWS_REGION"] = region
    page = links_page(
        f"{base}/{sha256}/{urllib.parse.quote(location.name)}#sha256={sha256}"
        for location, value in files.items()
        for sha256 in [value.removeprefix("sha256:")]
    )
    return NodePackages(page, variables, (str(folder),) if folder else (), missing)


def index_settings(lock: Lock, cluster: Cluster) -> bytes:
    """Return a `uv.toml` with the project's mirror and pulled wheels, for nodes that see them.

    A node cannot install from within the project, whose constraints may have moved on since.
    """
    if not (lock.folder and cluster.sees_local_files) or cluster.image:
        return b""
    import tomlkit

    own_file = lock.folder / "uv.toml"
    if own_file.exists():
        every = parse_toml(read_text(own_file), own_file)
    else:
        every = Project.load(lock.folder).setting("tool", "uv") or {}
    settings = {name: value for name, value in every.items() if "index" in name}
    links = (
        link if is_url(link) else str(lock.folder / link) for link in every.get("find-links", ())
    )
    if found := [link for link in links if is_url(link) or Path(link).exists()]:
        settings["find-links"] = found
    refuse_keys(text := tomlkit.dumps(settings), "The index settings of uv")
    return text.encode()


def _is_in_reach(cache: PackageCache, cluster: Cluster, dry: bool) -> bool:
    if cache.folder.local:
        return cluster.sees_local_files
    return not dry and str(cache.folder).startswith("s3://")
