"""Making a published result again, with the code and the pins that first made it."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from pinfold.project.lab.building import WheelBuilder
from pinfold.project.locks.entries import Publication
from pinfold.project.locks.lock import Lock
from pinfold.project.packages.accelerators import accelerator_here
from pinfold.project.packages.cache import PackageCache
from pinfold.project.packages.installing import locked_environment
from pinfold.project.pins.checkout import Checkout
from pinfold.project.project import Project, monorepo_root
from pinfold.project.published.catalog import file_of, latest, locked_versions
from pinfold.project.published.finding import LostError, find_published, folder_in, store_of
from pinfold.project.reproduce.contracts import answer_of
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.store.garbage import mark_published
from pinfold.store.runs import NodeFolder, Store
from pinfold.tools import git, run_program

_log = logging.getLogger(__name__)


def find_version(root: Path, text: str) -> Publication:
    """Return the result that `NAME` or `NAME@ID` names. A lock may have an earlier version."""
    name, _, node_id = text.partition("@")
    if not node_id or (file_of(root, name).exists() and latest(root, name)["id"] == node_id):
        return latest(root, name)
    for _, publication in locked_versions(root):
        if (publication["name"], publication["id"]) == (name, node_id):
            return publication
    raise InputError(f"No experiment publishes or locks {name} with the id {node_id}.")


def restore(
    root: Path, publication: Publication, store: Store | None = None, options: Sequence[str] = ()
) -> tuple[NodeFolder, bool]:
    """Return a result's folder, and whether it had to be made again.

    `options` go to its experiment's launcher, after those with which it was published.
    """
    store = store or store_of(publication, root)
    try:
        return find_published(publication, [store]), False
    except LostError:
        pass
    checkout, name = _checkout(root, publication), publication["name"]
    _log.info("Making %s again", name)
    arguments = [*publication["arguments"], *options, f"--store={store.location}", "--json"]
    # `--only` would change which runs `--set` applies to.
    if not any(word.startswith(("--set", "--only")) for word in arguments):
        arguments.append(f"--only={publication['node']}")
    folder = checkout.project.folder
    command = [str(_python_of(checkout, store)), str(folder / "launch.py"), *arguments]
    answer = answer_of(run_program(command, folder, dict(os.environ), True), name)
    for node in [*answer.get("artifacts", ()), *answer["runs"]]:
        if node["state"] == "failed":
            raise PinfoldError(f"{name} could not be made: {node['name']}: {node['message']}")
    try:
        restored = find_published(publication, [store])
    except InputError:
        made = folder_in(store, publication)
        why = "gave other bytes" if made.location.exists() else "no longer gives a node of its id"
        raise PinfoldError(
            f"{name} could not be restored: its experiment {why}. Copy its folder from another "
            "store. Or publish it anew, and move each experiment that uses it, with `pinfold lock "
            f"EXP --upgrade-package {name}`."
        ) from None
    mark_published(restored, name)
    return restored, True


def restore_small_results(project: Project, lock: Lock | None = None) -> None:
    """Restore those of a lock's results that were made at the smoke scale, if they are gone."""
    if not (root := monorepo_root(project.folder)):
        return
    for publication in (lock or Lock.read(project.folder)).entries.get("published", {}).values():
        is_small = publication["scale"] == "smoke" and not publication["cluster"]
        if is_small and store_of(publication, root).location.local:
            restore(root, publication)


def _checkout(root: Path, publication: Publication) -> Checkout:
    """Return the experiment as it was: at its noted commit, or else when the result was added."""
    experiment, commit = publication["name"].partition("/")[0], publication["commit"]
    if not commit or git(root, "cat-file", "-e", "--end-of-options", commit) is None:
        file = str(file_of(root, publication["name"]))
        adding = git(root, "log", "--reverse", "--format=%H", f"-S{publication['id']}", "--", file)
        commit = (adding or "").partition("\n")[0]
    return Checkout.find(f"{experiment}@{commit}" if commit else experiment, root)


def _python_of(checkout: Checkout, store: Store) -> Path:
    lock, caches = Lock.read(checkout.project.folder), [PackageCache(store.packages)]
    builder = WheelBuilder(lock, caches, checkout.home)
    files = [checkout.harness_wheel(caches), *map(builder.at_pin, lock.entries.get("lab", {}))]
    wheels = [(file.name, file.read_bytes()) for file in files]
    extra = accelerator_here(checkout.project, lock) or ""
    return locked_environment(lock, wheels, extra, caches, checkout.home)
