"""The runs of an experiment whose harness is not this one, as its own launcher plans them."""

import functools
import json
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pinfold.analysis.runs import describe_run
from pinfold.analysis.summary import NodeSummary
from pinfold.backends.profiles import package_caches, secrets_for
from pinfold.backends.submitting import live_status
from pinfold.data.sources.files import content_digest
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import cluster_for
from pinfold.graph.planning import refusals
from pinfold.graph.planning.hashing import Effort
from pinfold.graph.planning.plans import AnyPlan
from pinfold.nodes.train.plan.placement import run_placement
from pinfold.nodes.train.plan.plans import RunPlan
from pinfold.nodes.train.plan.refusals import doubts_about, faults_of
from pinfold.nodes.train.spec.job import RunJob
from pinfold.nodes.train.spec.run import Run
from pinfold.preflight import checks
from pinfold.preflight.fitting import fit
from pinfold.preflight.hardware import hardware_of
from pinfold.project.archive import experiment_members, write_tar
from pinfold.project.lab.building import WheelBuilder
from pinfold.project.packages.accelerators import accelerator_here, require_locked
from pinfold.project.packages.installing import locked_environment
from pinfold.project.pins.checkout import Checkout
from pinfold.project.project import monorepo_root
from pinfold.project.reproduce.contracts import answer_of
from pinfold.spec.errors import InputError
from pinfold.spec.job import Job
from pinfold.spec.paths import is_url, why_missing
from pinfold.spec.secrets import refuse_secrets, secret_values
from pinfold.store.documents import Document
from pinfold.store.objects import MAX_STORED_DATA_BYTES, put_object
from pinfold.store.runs import Status
from pinfold.tools import run_program
from pinfold.workspace.results import Results, summarized
from pinfold.workspace.selection import Picked, Selection

_log = logging.getLogger(__name__)


class PinnedRuns(Picked):
    """The runs that an experiment's own launcher plans for some `arguments`."""

    def __init__(
        self,
        context: LaunchContext,
        selection: Selection,
        verb: str,
        checkout: Checkout,
        arguments: Sequence[str],
    ) -> None:
        super().__init__(context, selection, verb)
        self.project, self.cluster, self.store = context.project, context.cluster, context.store
        self.lock = context.lock
        self._checkout = checkout
        self._arguments = list(arguments)
        self._planned: dict[str, tuple[Document, list[str]]] = {}
        """The launcher's description of each run, with the arguments that give it, by id."""

    @functools.cached_property
    def python(self) -> Path:
        """The experiment's own Python, with an accelerator's packages if it will train."""
        cluster, extra = self.cluster, None
        if cluster.is_this_machine and self.verb in ("run", "plan"):
            extra = accelerator_here(self.project, self.lock)
        elif cluster.device and not cluster.installs and self.project.accelerators:
            extra = cluster.device.platform
        if extra:
            require_locked(self.project, self.lock, extra)
        caches = package_caches(cluster, self.store)
        wheels = [(file.name, file.read_bytes()) for file in (self._wheel, *self._lab_wheels)]
        return locked_environment(self.lock, wheels, extra or "", caches, self._checkout.home)

    def _plan_picked(self) -> dict[str, AnyPlan]:
        return {plan.run.label: plan for plan in self.plans()}

    def results(self, plans: Mapping[str, AnyPlan]) -> Results:
        return summarized(list(plans.values()), [self.describe(plan) for plan in plans.values()])

    def plans(self, effort: Effort | None = None) -> list[RunPlan]:
        plans = self._ask(self._arguments, self.selection.only)
        if effort is None and self.verb in ("run", "plan"):
            return plans
        return [self._with_final_id(plan, effort) if plan.provisional else plan for plan in plans]

    def describe(self, plan: AnyPlan, status: Status | None = None) -> NodeSummary:
        if plan.id not in self._planned:
            return super().describe(plan)
        status = status or live_status(plan.folder)
        pin = {"harness": {"rev": self.project.pin and self.project.pin.rev}}
        header = status.record or self._planned[plan.id][0] | pin
        return describe_run(header | {"name": plan.node.label}, plan.folder, status)

    def obstacles(self, plan: RunPlan) -> list[str]:
        """Return the reasons why `run` would refuse, except those that matter only at launch."""
        return [problem for problems in self._problems(plan) for problem in problems]

    def refuse_unworkable(self, plans: Sequence[RunPlan]) -> None:
        for plan in plans:
            doubts, faults = self._problems(plan)
            refusals.refuse(self.context, plan.run, doubts, faults)

    def make_job(self, plan: RunPlan, dry: bool = False, stop_at: int | None = None) -> Job:
        """Return the job in which the experiment's own launcher trains a run.

        Unless it is `dry`, this copies the experiment into the store for hosts that cannot see it.
        """
        cluster, run = cluster_for(self.context, plan.run), plan.run
        root = monorepo_root(self.project.folder) or self.project.folder
        options = ["--force"] if self.context.force else []
        if stop_at:
            options.append(f"--stop-at={stop_at}")
        # An early harness does not choose a microbatch that fits.
        if _is_counted_here(run) and (
            rows := fit(run, hardware_of(cluster, run)).run.execution.microbatch
        ):
            options.append(f"--microbatch={rows}")
        is_in_place = self._is_seen_in_place
        working_folder = Path.cwd() if Path.cwd().is_relative_to(root) else root
        launcher = {
            "experiment": self.project.name,
            "python": str(self.python),
            "wheel": str(self._wheel),
            "lab_wheels": list(map(str, self._lab_wheels)),
            "root": str(root) if is_in_place else None,
            "snapshot": None if is_in_place else self._store_snapshot(plan, dry),
            "working_folder": str(Path.cwd() if is_in_place else working_folder.relative_to(root)),
            "script": os.path.relpath(self.project.folder / "launch.py", root),
            "arguments": self._planned[plan.id][1],
            "options": options,
        }
        placement = run_placement(cluster, run, self.store)
        if cluster.is_this_machine:  # The experiment's launcher detects the platform itself.
            placement = placement.replace(platform=None)
        names = secrets_for(cluster, run, self.store)
        sent = json.dumps([launcher, run.to_dict(), placement.to_dict(), cluster.to_dict()])
        refuse_secrets(sent.encode(), "An option, the profile or a variable", secret_values(names))
        return RunJob(
            id=plan.id,
            store=str(self.store.location),
            placement=placement,
            run=run,
            header={},
            secrets=names,
            launcher=launcher,
        )

    @functools.cached_property
    def _wheel(self) -> Path:
        return self._checkout.harness_wheel(package_caches(self.cluster, self.store))

    @functools.cached_property
    def _lab_wheels(self) -> list[Path]:
        caches = package_caches(self.cluster, self.store)
        builder = WheelBuilder(self.lock, caches, self._checkout.home)
        return list(map(builder.at_pin, self.lock.entries.get("lab", {})))

    @property
    def _is_seen_in_place(self) -> bool:
        return self.cluster.sees_local_files and not self.cluster.image

    def _ask(self, arguments: list[str], only: Sequence[str]) -> list[RunPlan]:
        """Ask the experiment's own launcher to plan its runs, and return their plans."""

        def call(verb: str) -> list[Document]:
            command = [str(self.python), str(self.project.folder / "launch.py"), verb, *arguments]
            command += [f"--store={self.store.location}", *(f"--only={o}" for o in only), "--json"]
            result = run_program(command, Path.cwd(), None, verb == "prepare")
            answer = answer_of(result, self.project.name)
            growing = [
                node["name"]
                for node in answer.get("artifacts", ())
                if node.get("waits_for") and "grown" in node
            ]
            if growing and self.verb == "run":
                raise InputError(
                    f"{growing[0]} adds runs as it goes, and `pinfold run` sends only those that "
                    "are known. Send it with its own launcher: `uv run launch.py --cluster ...`."
                )
            return list(answer["runs"])

        runs = call("plan")
        if any(run.get("waits_for") for run in runs) and self.verb == "run":
            _log.info("Building what the runs need on this machine.")
            call("prepare")
            runs = call("plan")
        for summary in runs:
            if summary.get("waits_for"):
                raise InputError(
                    f"{summary['name']} waits for {', '.join(summary['waits_for'])}. `pinfold run` "
                    "sends only runs whose inputs are made: pick those with --only, or run "
                    "`prepare` first."
                )
        plans = []
        for summary in runs:
            if "placement" in summary["inputs"] and self.cluster.device:
                raise InputError(
                    f"{summary['name']} has its placement in its id, so the node would give it "
                    "another. Send it with its own launcher: `uv run launch.py --cluster ...`."
                )
            self._planned[summary["id"]] = summary, arguments
            run, folder = Run.from_dict(summary["spec"]), self.store.run(summary["id"])
            plans.append(
                RunPlan(
                    node=run,
                    id=summary["id"],
                    inputs=summary["inputs"],
                    folder=folder,
                    tokens=summary["tokens"],
                    provisional=summary["provisional"],
                )
            )
        return plans

    def _with_final_id(self, plan: RunPlan, effort: Effort | None) -> RunPlan:
        """Plan a run again, giving the launcher the remote hashes that it would learn later."""
        arguments = list(self._arguments)
        for split, source in plan.run.data.sources.items():
            if not source.is_large or source.sha256 or why_missing(source.path):
                continue
            if effort == "trust":
                _log.info("Hashing %s, for the id of %s", source.path, plan.run.label)
                self.store.note_source(source.path, content_digest(source))
            if sha256 := self.store.source_digest(source.path):
                arguments.append(f"--set=data.{split}.sha256={sha256}")
        same = (
            other
            for other in self._ask(arguments, [plan.run.name])
            if other.run.label == plan.run.label
        )
        return next(same)

    def _problems(self, plan: RunPlan) -> tuple[list[str], list[str]]:
        """Return the problems that `--force` overrules, and those that it does not."""
        cluster, run = cluster_for(self.context, plan.run), plan.run
        if cluster.node_count > 1:
            return [], [
                f"`pinfold run` gives a run one node, not {cluster.node_count}. Pass --nodes 1, or "
                "bump the experiment and use its own launcher."
            ]
        if not _is_counted_here(run):
            doubts = list(cluster.capacity_problems())
            faults = [
                *checks.missing_inputs(run),
                *checks.checkpoint_problems(run, cluster, self.store),
                *checks.storage_problems(run, cluster, self.store),
            ]
        else:
            fitted = fit(run, hardware_of(cluster, run))
            doubts, faults = (
                doubts_about(self.context, fitted),
                faults_of(self.context, fitted),
            )
        root = monorepo_root(self.project.folder) or self.project.folder
        travelling = {} if self._is_seen_in_place else run.locations
        for setting, path in travelling.items():
            if not is_url(path) and not why_missing(path) and not Path(path).is_relative_to(root):
                faults.append(
                    f"{setting} is outside {root}, so it cannot travel. Copy it in first."
                )
        return doubts, faults

    def _store_snapshot(self, plan: RunPlan, dry: bool) -> str:
        members, _ = experiment_members(self.project, [plan.run.to_dict()], MAX_STORED_DATA_BYTES)
        with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
            write_tar(file := Path(scratch, "experiment.tar"), "", members)
            return put_object(None if dry else self.store, file.read_bytes())


def _is_counted_here(run: Run) -> bool:
    """Return whether this harness can estimate a run's memory.

    Otherwise that takes the experiment's own code or its own torch, which are not installed here.
    """
    return run.engine_name == "levanter" and not (run.jax or run.get("optimizer.function"))
