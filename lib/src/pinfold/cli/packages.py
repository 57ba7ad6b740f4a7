"""Keep a lab's own copy of the locked packages, so that nothing needs the index.

push   copies the locked wheels and the builder into STORE/packages/, once each by hash
pull   brings them into this checkout, where `uv run` finds them, and checks their hashes
check  lists the locked files that are neither on the index nor in the cache

Each exits 1 if a file is missing, after doing what it can for the rest.

examples:
  pinfold packages push exp108 --to /data/lab
  pinfold packages push --all --to s3://bucket/runs --platform linux-x86_64 --accelerator gpu
  pinfold packages pull exp108 --from /data/lab
  pinfold packages check --all --from /data/lab
"""

import argparse
import logging
from pathlib import Path

from pinfold.backends.profiles import load_cluster
from pinfold.cli.command import Result
from pinfold.cli.projects import choose_projects
from pinfold.project.locks.lock import Lock
from pinfold.project.locks.manifest import make_wheels_folder, wheels_folder
from pinfold.project.packages import copying
from pinfold.project.packages.accelerators import is_present
from pinfold.project.packages.cache import PackageCache
from pinfold.project.packages.platforms import HERE, PLATFORMS, Platform
from pinfold.project.project import ACCELERATORS, Project
from pinfold.spec.errors import InputError
from pinfold.store.credentials import credentials_problem
from pinfold.store.documents import Document
from pinfold.store.runs import Store

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=["push", "pull", "check"])
    add("experiments", nargs="*", metavar="EXP", help="a name or folder; default: this folder")
    add("--all", action="store_true", help="every experiment, frozen ones too")
    add("--to", "--from", dest="store", metavar="STORE", help="a folder, or s3://BUCKET/PREFIX")
    add("--cluster", metavar="NAME|FILE", help="take the store and S3 settings from a profile")
    add("--platform", type=str.lower, choices=list(PLATFORMS), help="default: this machine")
    add(
        "--accelerator",
        "--extra",
        action="append",
        type=str.lower,
        choices=["cpu", *ACCELERATORS],
        help="its packages too; repeatable; default: what this machine has, and for check, all",
    )


def run(options: argparse.Namespace) -> Result:
    projects = choose_projects(options.experiments, options.all)
    platform = PLATFORMS.get(options.platform, HERE)
    needs = [_needs(project, platform, options) for project in projects]
    url = _store(options)
    for project in projects if options.action == "pull" else []:
        _require_find_links(project)
    reports, lines = [], []
    for project, wanted in zip(projects, needs, strict=True):
        _log.info("%s: %d packages", project.name, len(wanted))
        # Listed anew, to see what the last experiment has put there.
        cache = PackageCache.in_store(url) if url else None
        report = {"name": project.name, "packages": len(wanted)}
        if options.action == "check" or cache is None:
            missing = copying.check(project, wanted, cache)
            outcome = f"{len(wanted) - len(missing)} of {len(wanted)} packages can be had"
        else:
            transfer = _transfer(options.action, project, wanted, cache, platform)
            report |= {"copied": sorted(transfer.copied), "present": sorted(transfer.present)}
            missing = transfer.missing
            outcome = f"{len(transfer.copied)} files copied, {len(transfer.present)} there already"
        reports.append(report | {"missing": missing})
        lines.append(f"{project.name}: {outcome}" + (". Missing:" if missing else "."))
        lines += [f"  {line}" for line in copying.describe_missing(missing)]
    data: Document = {"store": url, "experiments": reports}
    return Result("\n".join(lines), data, int(any(report["missing"] for report in reports)))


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
        # It may hold the address of a file that the index has lost, and that is here now.
        (project.folder / "uv.lock").unlink(missing_ok=True)
    return transfer


def _needs(project: Project, platform: Platform, options: argparse.Namespace) -> list[copying.Need]:
    lock = Lock.read(project.folder)
    locked = {package.extra for package in lock.packages}
    for name in set(options.accelerator or ()) & project.accelerators.keys() - locked:
        raise InputError(f"{project.name} has no {name} packages in its lock. Lock it again first.")
    usual = [name for name in ACCELERATORS if platform == HERE and is_present(name)]
    chosen = options.accelerator or (ACCELERATORS if options.action == "check" else usual)
    return copying.needs_of(lock, platform, chosen)


def _store(options: argparse.Namespace) -> str | None:
    """Its URL, once it is known to serve."""
    cluster = load_cluster(options.cluster, Path.cwd()) if options.cluster else None
    url = options.store
    if url is None and cluster:
        url = cluster.packages or cluster.store
    if url is None:
        if options.action == "check":
            return None
        flag = "--to" if options.action == "push" else "--from"
        raise InputError(f"Give the store with {flag}: a folder, or s3://BUCKET/PREFIX.")
    store = Store.open(url)
    if problem := credentials_problem(url):
        raise InputError(problem)
    store.check_reachable()
    if options.action == "push":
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
    if folder not in [(project.folder / one).resolve() for one in listed]:
        fix = f"Run `pinfold lock {project.name} --manifest-only`."
        if listed:
            fix = "Add it to find-links under [tool.uv], as a relative path."
        raise InputError(f"{project.name} does not have uv look for packages in {folder}. {fix}")
