"""An experiment's folder, with the store and the cluster that its nodes go to."""

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pinfold.backends import cluster_from
from pinfold.backends.profiles import load_cluster, package_caches
from pinfold.preflight.forecast import CompiledMemory
from pinfold.project.ids.imports import ImportFinder
from pinfold.project.ids.lab_code import LabModules
from pinfold.project.ids.modules import Modules
from pinfold.project.locks.environment import check_environment
from pinfold.project.locks.lock import Lock
from pinfold.project.packages.accelerators import accelerator_here, install_accelerator
from pinfold.project.packages.verifying import ProjectEnvironment
from pinfold.project.pins import harness
from pinfold.project.project import Project
from pinfold.spec.cluster import Cluster
from pinfold.spec.errors import InputError
from pinfold.store.credentials import credentials_problem
from pinfold.store.records import Closure
from pinfold.store.runs import Store

_log = logging.getLogger(__name__)


@dataclass
class LaunchContext:
    project: Project
    cluster: Cluster
    store: Store
    profile: str
    """The cluster profile's name or path, for commands that the user is told to type."""
    has_fixed_nodes: bool = False
    """Whether the user has said how many hosts a run gets."""
    scale: str | None = None
    force: bool = False
    """Whether to launch in spite of an estimate, a limit or a scheduler that does not answer."""
    launch_id: str | None = None
    """The id of this launch in the store's ledger, if it is entered there."""
    drift: list[str] = field(default_factory=list)
    """The differences between the environment and the lock. Only an unpinned harness has any."""
    closures: dict[str, Closure] = field(default_factory=dict)
    """A cache of closures, so that files that a sweep's nodes share are read and stored once."""
    is_interrupted: Callable[[], bool] = lambda: False
    """A check for Ctrl-C, which raises no exception while the scheduler is running."""
    meanwhile: Callable[[], object] = lambda: None
    """A callback that runs often while the launcher tokenizes, so that other jobs still start."""
    compiled: dict[str, CompiledMemory] = field(default_factory=dict)
    """XLA's count of the memory of each step that `plan --exact` has compiled."""
    sizes: dict[str, int] = field(default_factory=dict)
    """A cache of each source's size in bytes, by path."""
    said: set[str] = field(default_factory=set)
    """The lines about the runs' data that have been printed, so that none is printed twice."""

    @classmethod
    def open(
        cls,
        project: Project,
        profile: str,
        store: str | None,
        placement: Mapping[str, object],
        home: Path | None = None,
    ) -> "LaunchContext":
        """Load the cluster's profile and open the store.

        `home` is the experiment's usual folder, if `project` is a checkout from git history.
        """
        home = home or project.folder
        cluster = load_cluster(profile, home, placement)
        url = (cluster.store or str(home / "runs")) if store is None else store
        return cls(project, cluster, Store.open(url), profile, "nodes" in placement)

    @functools.cached_property
    def lock(self) -> Lock:
        return Lock.read(self.project.folder)

    @functools.cached_property
    def modules(self) -> Modules:
        return Modules(self.project.folder)

    @functools.cached_property
    def imports(self) -> ImportFinder:
        return ImportFinder(self.modules, self.lock, self.lab)

    @functools.cached_property
    def lab(self) -> LabModules:
        if not (pins := self.lock.entries.get("lab")):
            return LabModules({}, {})
        from pinfold.project.lab.installed import lab_wheels  # Most launches need none of it.

        builders = {name: pin["build"] for name, pin in pins.items()}
        return LabModules(lab_wheels(self.lock, self.project.folder), builders)

    def check_store(self) -> None:
        if problem := credentials_problem(str(self.store.location)):
            raise InputError(problem)
        self.store.check_reachable()

    @functools.cached_property
    def is_store_in_reach(self) -> bool:
        try:
            self.check_store()
        except InputError as error:
            _log.warning("warning: the plan takes the store for empty. %s", error)
            return False
        return True

    def check_environment(self) -> bool:
        """Check the environment against the lock, and return whether packages were reinstalled.

        This process may already have imported the packages that were replaced.
        """
        environment = ProjectEnvironment(self.project, self.lock)
        if environment.is_in_use and not harness.is_dirty() and environment.verify():
            return True
        self.drift = check_environment(self.project, self.lock)
        for line in self.drift:
            _log.warning("warning: with an unpinned harness, %s.", line)
        return False

    def install_accelerator(self, only_plans: bool = False) -> None:
        """Install the accelerator's packages into this environment, if workers will run in it."""
        cluster = self.cluster
        if cluster.is_this_machine:
            name = accelerator_here(self.project, self.lock)
        elif cluster.installs or only_plans or not cluster.device:
            return
        else:
            name = cluster.device.platform
        # An accelerator that the lock lacks is among the problems that preflight lists.
        if name and (cluster.is_this_machine or any(p.extra == name for p in self.lock.packages)):
            caches = package_caches(cluster, self.store)
            install_accelerator(self.project, self.lock, name, caches)

    def to_dict(self) -> Mapping[str, object]:
        plain = ("profile", "has_fixed_nodes", "scale", "force", "launch_id", "drift")
        return {
            "project": str(self.project.folder),
            "cluster": self.cluster.to_dict(),
            "store": str(self.store.location),
        } | {name: getattr(self, name) for name in plain}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "LaunchContext":
        opened = {
            "project": Project.load(Path(values["project"])),
            "cluster": cluster_from(values["cluster"]),
            "store": Store.open(values["store"]),
        }
        return cls(**{**values, **opened})
