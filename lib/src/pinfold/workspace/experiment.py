"""An experiment's folder, opened anew for each verb."""

import contextlib
import importlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from pinfold.backends import close_backends
from pinfold.graph.context import LaunchContext
from pinfold.graph.planning.plans import AnyPlan
from pinfold.project.bytecode import forget_bytecode
from pinfold.project.project import LOCK, Project
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.store.cache import adopt_archived_cache
from pinfold.workspace.selection import STARTING_VERBS, PickedNodes, Selection, Wanted

_log = logging.getLogger(__name__)

_WATCHING_VERBS = ("status", "logs", "stop", "metrics", "report", "reproduce", "wait")
_WORKING_VERBS = (*STARTING_VERBS, "export", "evaluate", "sample")


class RestartError(PinfoldError):
    """Python must restart, since packages that it may have imported were installed again."""


class NoModelError(InputError):
    """No run has finished, and no other model was named."""


class Experiment:
    """An experiment, with the store and the cluster that its nodes go to."""

    def __init__(
        self,
        folder: str | Path = ".",
        *,
        store: str | Path | None = None,
        cluster: str | Path = "local",
        **placement: object,
    ) -> None:
        """Open an experiment. `placement` overrides the profile, as in `nodes=4, max_runs=2`."""
        self._folder = Path(folder).expanduser().resolve()
        self._store = None if store is None else os.fspath(store)
        self._cluster = os.fspath(cluster)
        self._placement = placement
        self.launched: dict[str, AnyPlan] = {}
        """The plans of the last launches, by name. Their jobs go on even if an edit moves an id."""
        self._store = str(self.context().store.location)  # Resolved once, in case of a later chdir.

    def context(self) -> LaunchContext:
        return LaunchContext.open(
            Project.load(self._folder), self._cluster, self._store, self._placement
        )

    @contextlib.contextmanager
    def picking(self, nodes: Wanted, verb: str, force: bool = False) -> Iterator[PickedNodes]:
        """Read the experiment's files, check its environment, and yield the nodes for a verb."""
        selection = nodes if isinstance(nodes, Selection) else Selection(nodes=nodes)
        context = self.context()
        context.scale, context.force = selection.scale, force
        # A starting verb first reports every error that it can find without the store.
        if verb not in STARTING_VERBS:
            context.check_store()
        _import_afresh_from(self._folder)
        picked = PickedNodes(context, selection, verb)
        adopt_archived_cache(self._folder)
        context.lock  # noqa: B018  (no verb works without one)
        _check_environment(context, verb)
        if verb in _WORKING_VERBS:
            context.install_accelerator(only_plans=verb == "plan")
        try:
            yield picked
        finally:
            close_backends()


def _import_afresh_from(folder: Path) -> None:
    """Have a task or an objective come from this experiment's files as they are now.

    In a notebook, a module of that name may have been imported before an edit, or from another
    experiment. Its old defaults would then be written into the run.
    """
    if Path(sys.argv[0]).resolve() == folder / "launch.py":  # It has only just read them.
        return
    for file in folder.glob("*.py"):
        origin = getattr(sys.modules.get(file.stem), "__file__", None)
        if origin and Path(origin).with_name(LOCK).exists() and file.stem != "launch":
            del sys.modules[file.stem]
        forget_bytecode(file)
    experiments = [entry for entry in sys.path if Path(entry, LOCK).exists()]
    first = sys.path.index(experiments[0]) if experiments else len(sys.path)
    if sys.path[first : first + 1] != [str(folder)]:
        sys.path.insert(first, str(folder))
    importlib.invalidate_caches()


def _check_environment(context: LaunchContext, verb: str) -> None:
    try:
        if context.check_environment():
            raise RestartError(
                "Packages that differed from the lock were replaced. Restart Python."
            )
    except InputError as error:
        # A broken environment must not keep anyone from watching or stopping a live run.
        if verb not in _WATCHING_VERBS:
            raise
        _log.warning("warning: %s", error)
