"""The verbs `publish` and `restore`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.analysis.tables import short_path
from pinfold.backends.profiles import load_cluster
from pinfold.project.audit.secrets import refuse_keys
from pinfold.project.locks.entries import Ancestor, Publication
from pinfold.project.project import Project, monorepo_root
from pinfold.project.published import restoring
from pinfold.project.published.catalog import PUBLISHED, file_of, locked_versions
from pinfold.project.published.finding import hashes_of
from pinfold.project.reproduce import contracts
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.paths import from_here
from pinfold.spec.secrets import refuse_secrets, secret_values
from pinfold.store.documents import Document, encode
from pinfold.store.garbage import mark_published
from pinfold.store.location import Location
from pinfold.store.needs import ancestry, home_of, stored_inputs
from pinfold.store.records import without_timings
from pinfold.store.runs import NodeFolder, Store, is_artifact
from pinfold.tools import git
from pinfold.workspace.result import Result


@dataclass(frozen=True, kw_only=True, repr=False)
class PublishedResult(Result):
    name: str
    id: str
    file: str
    """The file in the repository that describes the result."""
    path: str
    """The node's folder in its store."""
    behind: list[str]
    """The experiments whose locks have another version."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Restored(Result):
    name: str
    id: str
    path: str
    rebuilt: bool


def publish(
    experiment: str,
    node: str,
    *,
    name: str | None = None,
    store: str | None = None,
    cluster: str | None = None,
    arguments: Sequence[str] = (),
) -> PublishedResult:
    """Give a finished node a name, `EXPERIMENT/NAME`, by which other experiments can read it.

    `arguments` are the launcher's further options, such as its `--scale`.
    """
    project = Project.find(experiment)
    root = require_monorepo(project.folder)
    file = file_of(root, full_name := f"{project.name}/{name or node}")
    if cluster:
        load_cluster(cluster, project.folder)  # It sets up access to the profile's store.
    where = [f"--store={from_here(store)}"] if store else []
    where += [f"--cluster={_profile(cluster, Path.cwd())}"] if cluster else []
    summary = _finished(contracts.ask(project.folder, "status", *arguments, *where), node)
    folder = NodeFolder.open(summary["path"].removesuffix("/out"))
    record = folder.record()
    home = home_of(folder, record).location
    is_inside = home.local and home.local.is_relative_to(root)
    sources = [str(project.folder), "shared/data", f":(exclude){project.folder / PUBLISHED}"]
    is_clean = git(root, "status", "--porcelain", "--", *sources) == ""
    publication = Publication(
        name=full_name,
        node=node,
        id=record["id"],
        kind="artifact" if is_artifact(record) else "run",
        store=Path(home.path).relative_to(root).as_posix() if is_inside else str(home),
        hashes=hashes_of(folder, record),
        weights_sha256=record.get("weights_sha256"),
        scale=record.get("scale"),
        arguments=list(arguments),
        cluster=cluster and _profile(cluster, Path.cwd()).removeprefix(f"{root}/"),
        commit=git(root, "rev-parse", "HEAD") if is_clean else None,
        final=without_timings(record["final"]),
        lineage=_lineage(folder),
    )
    refuse_secrets(content := encode(publication), "An option", secret_values())
    refuse_keys(json.dumps(publication["arguments"]), "An option")
    mark_published(folder, full_name)
    Location.parse(file).write(content)
    behind = [
        user
        for user, locked in locked_versions(root)
        if locked["name"] == full_name and locked["id"] != record["id"]
    ]
    lines = [
        f"Published {record['id']} as {full_name}. Commit {short_path(str(file))}"
        + ("." if is_clean else f", together with {project.name} as it is now."),
        f'Read it with pf.published("{full_name}"), and then run `pinfold lock`.',
        *(
            f"{user} keeps its version until `pinfold bump {user} --package {full_name}`."
            for user in behind
        ),
    ]
    return PublishedResult(
        name=full_name,
        id=record["id"],
        file=str(file),
        path=str(folder.location),
        behind=behind,
        text="\n".join(lines),
    )


def restore(name: str, *, store: str | None = None, cluster: str | None = None) -> Restored:
    """Make a published result again, under its own pin, if its files are gone.

    `name` is `EXPERIMENT/NAME`, with `@ID` for an earlier version that a lock still has.
    """
    root = require_monorepo(Path.cwd())
    publication = restoring.find_version(root, name)
    profile = _profile(cluster, Path.cwd()) if cluster else None
    profile = profile or (publication["cluster"] and _profile(publication["cluster"], root))
    if profile:
        load_cluster(profile, root)
    options = [f"--cluster={profile}"] if profile else []
    target = Store.open(store) if store else None
    folder, rebuilt = restoring.restore(root, publication, target, options)
    outcome = "was made again, with the published bytes" if rebuilt else "is whole already"
    return Restored(
        name=publication["name"],
        id=publication["id"],
        path=str(folder.location),
        rebuilt=rebuilt,
        text=f"{publication['name']} {outcome}: {short_path(str(folder.location))}",
    )


def require_monorepo(near: Path) -> Path:
    if not (root := monorepo_root(near)):
        raise InputError(f"Results are shared within a monorepo, and {near} is in none.")
    return root


def _profile(cluster: str, start: Path) -> str:
    """Return a profile's name as it is, and the path of a profile's file as an absolute one."""
    return from_here(str(start / cluster)) if (start / cluster).is_file() else cluster


def _finished(status: Document, name: str) -> Document:
    nodes = {node["name"]: node for node in [*status.get("artifacts", ()), *status["runs"]]}
    if name not in nodes:
        raise InputError(f"The experiment has no node {name!r}. {list_choices(name, nodes)}")
    node = nodes[name]
    if node["state"] != "done" or node.get("damage"):
        why = " ".join(node.get("damage") or filter(None, [node.get("message")]))
        raise InputError(
            f"{name} is {'damaged' if node.get('damage') else node['state']}, and only a finished "
            f"node can be published. {why or 'Launch it, or give the options that you launched '}"
            + ("" if why else "with, such as --scale smoke.")
        )
    return dict(node)


def _lineage(folder: NodeFolder) -> list[Ancestor]:
    return [
        Ancestor(
            id=record["id"],
            name=record["name"],
            experiment=record.get("experiment"),
            harness=record["harness"].get("rev"),
            needs=sorted({path.id for path in stored_inputs(record).values()}),
        )
        for _, record in ancestry([folder])
    ]
