"""The one way into the harness: every verb of both command lines, as a method."""

from collections.abc import Callable
from typing import Any, cast

import pinfold.workspace as verbs
from pinfold.workspace.experiment import Experiment


class _Lazy:
    """A method whose module is imported when it is first used, so a launch imports one verb."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load = load

    def __get__(self, instance: object, owner: type) -> Any:
        return self._load().__get__(instance, owner)


def _lazy[M](load: Callable[[], M]) -> M:
    return cast(M, _Lazy(load))


class Workspace(Experiment):
    """An experiment's verbs, for a script or a notebook. Each returns a typed `Result`.

    The verbs of `launch.py` take the nodes that are wanted, and read the experiment's files afresh.
    The verbs of `pinfold` work across experiments and stores, and so are static methods.
    """

    plan = _lazy(lambda: verbs.planning.plan)
    run = _lazy(lambda: verbs.launching.run)
    prepare = _lazy(lambda: verbs.launching.prepare)
    export = _lazy(lambda: verbs.launching.export)
    inspect = _lazy(lambda: verbs.inspecting.inspect)
    status = _lazy(lambda: verbs.watching.status)
    wait = _lazy(lambda: verbs.watching.wait)
    stop = _lazy(lambda: verbs.watching.stop)
    logs = _lazy(lambda: verbs.watching.logs)
    read_logs = _lazy(lambda: verbs.watching.read_logs)
    metrics = _lazy(lambda: verbs.measuring.metrics)
    benchmark = _lazy(lambda: verbs.measuring.benchmark)
    tune = _lazy(lambda: verbs.tuning.tune)
    evaluate = _lazy(lambda: verbs.evaluating.evaluate)
    sample = _lazy(lambda: verbs.evaluating.sample)
    report = _lazy(lambda: verbs.reporting.report)
    reproduce = _lazy(lambda: verbs.reproducing.reproduce)

    new = _lazy(lambda: staticmethod(verbs.creating.new))
    list_experiments = _lazy(lambda: staticmethod(verbs.listing.list_experiments))
    lock = _lazy(lambda: staticmethod(verbs.locking.lock))
    audit = _lazy(lambda: staticmethod(verbs.auditing.audit))
    bump = _lazy(lambda: staticmethod(verbs.bumping.bump))
    diff = _lazy(lambda: staticmethod(verbs.diffing.diff))
    packages = _lazy(lambda: staticmethod(verbs.packaging.packages))
    archive = _lazy(lambda: staticmethod(verbs.archiving.archive))
    stage = _lazy(lambda: staticmethod(verbs.staging.stage))
    publish = _lazy(lambda: staticmethod(verbs.publishing.publish))
    restore = _lazy(lambda: staticmethod(verbs.publishing.restore))
    upload = _lazy(lambda: staticmethod(verbs.uploading.upload))
    history = _lazy(lambda: staticmethod(verbs.history.history))
    gc = _lazy(lambda: staticmethod(verbs.collecting.gc))
    verify = _lazy(lambda: staticmethod(verbs.verifying.verify))
    doctor = _lazy(lambda: staticmethod(verbs.doctoring.doctor))
    fit = _lazy(lambda: staticmethod(verbs.fitting.fit))
    compare = _lazy(lambda: staticmethod(verbs.comparing.compare))
    report_stores = _lazy(lambda: staticmethod(verbs.reporting.report_stores))
    report_lab = _lazy(lambda: staticmethod(verbs.lab_report.report_lab))
    reproduce_stored = _lazy(lambda: staticmethod(verbs.reproducing.reproduce_stored))
    reproduce_results = _lazy(lambda: staticmethod(verbs.reproducing.reproduce_results))
    update_results = _lazy(lambda: staticmethod(verbs.reproducing.update_results))
    pinned = _lazy(lambda: staticmethod(verbs.pinned_workspace.PinnedWorkspace))
