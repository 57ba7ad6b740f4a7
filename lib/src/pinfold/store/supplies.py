"""What a node needs beside the experiment's packages: locked tools, an environment, extensions.

Each is installed into this machine's cache when a node first needs it here.
"""

import contextlib
import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Required, TypedDict, cast

from pinfold.guard.policy import POLICY_VARIABLE
from pinfold.spec.declarations import InstalledTool
from pinfold.spec.errors import PinfoldError
from pinfold.spec.job import Job
from pinfold.store.cache import cache_folder
from pinfold.store.documents import digest
from pinfold.store.leases import lease
from pinfold.store.location import Location


class SupplyOrder(TypedDict, total=False):
    lock: Required[str]
    """The text of the experiment's lock, or of the part of it that the node needs."""
    experiment: Required[str]
    """The experiment's folder. A machine that sees it may use the files that were pulled."""
    tools: Required[list[str]]
    """The node's declared tools. Those that are not locked are ignored."""
    environment: str
    environment_lock: str
    compiled: dict[str, list[str]]
    """The file name and hash of each compiled wheel of the lab, which may not suit the machine."""
    store: str
    """The store that has those wheels among its objects."""
    caches: list[str]
    uv_settings: str
    """A `uv.toml` with the experiment's indexes."""


class Supplies(TypedDict):
    tools: dict[str, InstalledTool]
    python: str | None
    """The interpreter of the node's environment, or None for the experiment's."""
    wheels: dict[str, str]
    """The path of each lab package's wheel that had to be built again for this machine."""
    folders: list[str]
    """The cache entries that hold all of the above."""


def supplies_of(job: Job) -> Supplies:
    if not job.supplies:
        return Supplies(tools={}, python=None, wheels={}, folders=[])
    return supplied(cast(SupplyOrder, job.supplies))


def supplied(order: SupplyOrder) -> Supplies:
    """Return where an order's supplies are, after installing those that this machine lacks."""
    # Nodes of several kinds may share one cache.
    key = digest(["supplies", order, sys.base_prefix, platform.machine()])
    memo = Location.parse(cache_folder("hashes") / f"{key}.json")
    with contextlib.suppress(OSError, ValueError):
        if _hold(supplies := cast(Supplies, json.loads(memo.read()))):
            return supplies
    done = subprocess.run(
        [sys.executable, "-P", "-m", "pinfold.project.programs.supplying"],
        input=json.dumps(order),
        env={name: value for name, value in os.environ.items() if name != POLICY_VARIABLE},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        why = " ".join(done.stderr.split())[-1200:] or "Its process was killed."
        raise PinfoldError(f"Could not install what the node needs on {platform.node()}: {why}")
    memo.write(done.stdout.encode())
    _hold(supplies := cast(Supplies, json.loads(done.stdout)))
    return supplies


def _hold(supplies: Supplies) -> bool:
    """Keep `pinfold gc` from the supplies while this process lives. Return whether all exist."""
    folders = list(map(Path, supplies["folders"]))
    for folder in folders:
        lease(folder.parent if folder.name == "env" else folder)
    return all(f.exists() and (f.name != "env" or f.with_name("ready").exists()) for f in folders)
