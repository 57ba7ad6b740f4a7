"""The verb `packages`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Required, TypedDict

from pinfold.backends.profiles import load_cluster
from pinfold.project.locks.lock import Lock
from pinfold.project.locks.manifest import make_wheels_folder, wheels_folder
from pinfold.project.packages import copying
from pinfold.project.packages.accelerators import is_present
from pinfold.project.packages.cache import PackageCache
from pinfold.project.packages.platforms import HERE, PLATFORMS, Platform
from pinfold.project.programs import keeping
from pinfold.project.programs.conda import Conda
from pinfold.project.project import ACCELERATORS, Project
from pinfold.spec.errors import InputError
from pinfold.store.credentials import credentials_problem
from pinfold.store.runs import Store
from pinfold.workspace.projects import choose_projects
from pinfold.workspace.result import Result

_log = logging.getLogger(__name__)


class ExperimentPackages(TypedDict, total=False):
    name: Required[str]
    packages: Required[int]
    missing: dict[str, str]
    """Why each missing package cannot be had, by `name==version`."""

    # The names of files, for `push` and `pull`.
    copied: list[str]
    present: list[str]


@dataclass(frozen=True, kw_only=True, repr=False)
class PackageReport(Result):
    store: str | None
    experiments: list[ExperimentPackages]


def packages(
    action: Literal["push", "pull", "check"],
    experiments: Sequence[str] = (),
    *,
    every: bool = False,
    store: str | None = None,
    cluster: str | None = None,
    platform: str | None = None,
    accelerators: Sequence[str] = (),
) -> PackageReport:
    """Copy the locked packages into a store's cache or out of it, or check that they can be had."""
    projects = choose_projects(experiments, every)
    target = PLATFORMS.get(platform or "", HERE)
    needs = [_needs(project, target, action, accelerators) for project in projects]
    url = _store(action, store, cluster)
    for project in projects if action == "pull" else []:
        _require_find_links(project)
    reports, lines = [], []
    for project, wanted in zip(projects, needs, strict=True):
        _log.info("%s: %d packages", project.name, len(wanted))
        # Open the cache anew, to see what the previous experiment has put there.
        cache = PackageCache.in_store(url) if url else None
        conda = Conda(Lock.read(project.folder), [cache] if cache else [], project.folder)
        count = len(wanted) + len(keeping.conda_files(conda.lock, target))
        report = ExperimentPackages(name=project.name, packages=count)
        if action == "check" or cache is None:
            missing = copying.check(project, wanted, cache)
            missing |= keeping.check_files(conda, target, cache)
            outcome = f"{count - len(missing)} of {count} packages can be had"
        else:
            transfer = _transfer(action, project, wanted, cache, target)
            copy_files = keeping.push_files if action == "push" else keeping.pull_files
            copy_files(conda, target, cache, transfer)
            report |= {"copied": sorted(transfer.copied), "present": sorted(transfer.present)}
            missing = transfer.missing
            outcome = f"{len(transfer.copied)} files copied, {len(transfer.present)} there already"
        reports.append(report | {"missing": missing})
        lines.append(f"{project.name}: {outcome}" + (". Missing:" if missing else "."))
        lines += [f"  {line}" for line in copying.describe_missing(missing)]
    is_whole = not any(report["missing"] for report in reports)
    return PackageReport(store=url, experiments=reports, text="\n".join(lines), succeeded=is_whole)


def _transfer(
    action: str,
    project: Project,
    needs: list[copying.Need],
    cache: PackageCache,
    platform: Platform,
) -> copying.Transfer:
    if action == "push":
        return copying.push(project, needs, cache)
    make_wheels_folder(project.folder)
    transfer = copying.pull(project, needs, cache)
    lacking = {need.package.extra for need in needs if need.package.pin in transfer.missing}
    if lacking <= set(ACCELERATORS) and platform.marker == HERE.marker:
        copying.resolve_without_index(project)
    else:
        # uv.lock may hold the URL of a file that the index has lost, and that was just pulled.
        (project.folder / "uv.lock").unlink(missing_ok=True)
    return transfer


def _needs(
    project: Project, platform: Platform, action: str, accelerators: Sequence[str]
) -> list[copying.Need]:
    lock = Lock.read(project.folder)
    locked = {package.extra for package in lock.packages}
    if name := min(set(accelerators) & project.accelerators.keys() - locked, default=None):
        raise InputError(f"{project.name} has no {name} packages in its lock. Lock it again first.")
    usual = [name for name in ACCELERATORS if platform == HERE and is_present(name)]
    chosen = accelerators or (ACCELERATORS if action == "check" else usual)
    needs = copying.needs_of(lock, platform, chosen)
    return [*needs, *keeping.environment_needs(project.folder, lock, platform)]


def _store(action: str, url: str | None, profile: str | None) -> str | None:
    """Return the URL of the store that has the package cache, after checking that it is usable."""
    cluster = load_cluster(profile, Path.cwd()) if profile else None
    if url is None and cluster:
        url = cluster.packages or cluster.store
    if url is None:
        if action == "check":
            return None
        flag = "--to" if action == "push" else "--from"
        raise InputError(f"Give the store with {flag}: a folder, or s3://BUCKET/PREFIX.")
    store = Store.open(url)
    if problem := credentials_problem(url):
        raise InputError(problem)
    store.check_reachable()
    if action == "push":
        store.check_writable("Fix that, or choose another with --to.")
    elif not store.packages.names():
        raise InputError(
            f"{store.location} has no package cache. Give the store that `pinfold packages push` "
            "was given, without packages/ at its end."
        )
    return str(store.location)


def _require_find_links(project: Project) -> None:
    folder = wheels_folder(project.folder)
    listed = project.setting("tool", "uv", "find-links") or []
    if folder not in [(project.folder / link).resolve() for link in listed]:
        fix = f"Run `pinfold lock {project.name} --manifest-only`."
        if listed:
            fix = "Add it to find-links under [tool.uv], as a relative path."
        raise InputError(f"{project.name} does not have uv look for packages in {folder}. {fix}")
