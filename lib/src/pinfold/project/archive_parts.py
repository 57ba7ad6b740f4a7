"""The packages and the published results that go into an archive."""

import importlib.metadata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pinfold.project.lab.wheels import Wheel
from pinfold.project.locks.lock import Lock
from pinfold.project.packages.cache import PackageCache
from pinfold.project.packages.copying import BUILT, Need, collect_wheels
from pinfold.project.packages.platforms import HERE
from pinfold.project.pins import harness
from pinfold.project.programs.conda import Conda
from pinfold.project.programs.keeping import conda_files, environment_needs
from pinfold.project.project import Project
from pinfold.project.published.finding import ARCHIVED_RESULTS
from pinfold.store.documents import Document
from pinfold.store.runs import ARTIFACTS, NodeFolder, is_artifact


@dataclass(frozen=True)
class Packages:
    installed: dict[str, Path | bytes]
    """The wheels that `uv run` installs, by their names."""
    own: dict[str, str]
    """The wheel of each package that no index has: the harness, the lab's, and those from git."""
    built: list[str]
    """The wheels that were built from locked source archives."""
    on_demand: dict[str, Path]
    """The files of tools and second environments, which are installed when a node needs them."""


def packages_of(project: Project, extra: str, cache: PackageCache | None) -> Packages:
    """Collect an experiment's packages for this machine. Its environment must be installed."""
    lock = Lock.read(project.folder)
    (site_packages,) = project.folder.glob(".venv/lib/python*/site-packages")
    own = {"pinfold": harness.wheel(site_packages)}
    needed = lock.needed_here(extra)
    for name in [*lock.entries.get("lab", ()), *(p.name for p in needed if p.from_url)]:
        (installed,) = importlib.metadata.distributions(name=name, path=[str(site_packages)])
        wheel = Wheel.of_installed(installed)
        own[name] = wheel.name, wheel.zipped
    locked = collect_wheels(project, [Need(p, HERE) for p in needed if not p.from_url], cache)

    helpers = lock.installers(lock.entries.get("lab", ()))
    needs = [Need(package, HERE) for package in helpers if HERE.needs(package, package.extra or "")]
    later = collect_wheels(project, [*needs, *environment_needs(project.folder, lock, HERE)], cache)
    conda = Conda(lock, [cache] if cache else [], project.folder)
    later += map(conda.fetch, conda_files(lock, HERE))
    return Packages(
        installed={**dict(own.values()), **{file.name: file for file in locked}},
        own={package: name for package, (name, _) in own.items()},
        built=sorted(file.name for file in locked if file.parent.name == BUILT),
        on_demand={file.name: file for file in later},
    )


@dataclass
class PublishedResults:
    members: dict[Path, Path | bytes] = field(default_factory=dict)
    """The files to add, by their paths in the experiment's folder."""
    size: int = 0
    folders: tuple[str, ...] = ()
    """The folder of every result that the experiment reads, with a closing slash."""
    left_out: dict[str, str] = field(default_factory=dict)


def published_results(nodes: Iterable[Document], budget: int) -> PublishedResults:
    """Return copies of the published results among a launcher's nodes, as far as they fit."""
    results = PublishedResults()
    paths = {node["name"]: node["path"] for node in nodes if node.get("kind") == "published"}
    for name, path in paths.items():
        folder = NodeFolder.open(path.removesuffix("/out"))
        results.folders += (f"{folder.location}/",)
        record, listing = folder.record(), folder.location.listing()
        # `train.init` reads a checkpoint.
        last = [f"checkpoints/step-{step}/" for step in folder.checkpoints.steps()[-1:]]
        wanted = ("record.json", "files.json", "metrics.jsonl", "out/", "hf/", "hf-step-", *last)
        sizes = {file: size for file, (size, _) in listing.items() if file.startswith(wanted)}
        if results.size + (size := sum(sizes.values())) > budget:
            results.left_out[name] = f"its {size / 2**20:,.1f} MiB are over --max-data"
            continue
        results.size += size
        target = Path(ARCHIVED_RESULTS, ARTIFACTS if is_artifact(record) else "", record["id"])
        for file in sizes:
            source = folder.location / file
            results.members[target / file] = source.local or source.read()
    return results
