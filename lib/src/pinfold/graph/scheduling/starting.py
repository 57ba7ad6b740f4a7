"""The last checks on planned nodes, and the jobs for those that have work left."""

import contextlib
import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pinfold.analysis.data import describe_data
from pinfold.backends.submitting import live_status
from pinfold.data.batching.prepare import check_vocabulary
from pinfold.graph.planning.id_changes import History
from pinfold.graph.planning.plans import (
    AnyPlan,
    ArtifactPlan,
    Choice,
    Plan,
    TokensPlan,
    Waiting,
    Workable,
    runs_among,
    tokenizing_of,
)
from pinfold.graph.scheduling.jobs import make_job
from pinfold.graph.site import Site
from pinfold.inference.model import checkpoint_at
from pinfold.models.pretrained import check_shapes, check_weights
from pinfold.nodes.evaluate.spec import Evaluate
from pinfold.nodes.train.plan.tokenizing import is_ready, token_cache
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives import objective_of
from pinfold.spec.errors import InputError
from pinfold.spec.job import Job
from pinfold.spec.sources import is_trained_on
from pinfold.store.damage import Fault, export_faults
from pinfold.store.location import Location
from pinfold.store.metrics import curve_fault
from pinfold.store.outputs import STRAY, StoredPath, is_built, output_faults
from pinfold.store.runs import FINAL_STATES

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LaunchOptions:
    """What a launch is asked for, beside its nodes."""

    launched: float
    """A request to stop that is older than this is void."""
    trains: bool = True
    """False for `prepare`."""
    reuse: bool = False
    stop_at: int | None = None
    from_step: int | None = None
    rewound: tuple[str, ...] = ()
    """The names of the runs that go back to `from_step`."""
    placed: tuple[str, ...] = ()
    """Overrides that are not in the id, and so are lost on a run that has finished."""
    explains: bool = True
    """Say how a node differs from an earlier one of its name."""
    scored: tuple[str, ...] = ()
    """The names of the nodes that this graph scores or samples. Those runs need no validation."""

    def step_of(self, plan: AnyPlan) -> int | None:
        """The checkpoint that a run is to go back to."""
        is_meant = {plan.node.name, plan.node.label} & set(self.rewound)
        return self.from_step if is_meant else None


def distinct[P: AnyPlan](plans: Iterable[P]) -> list[P]:
    """One plan for each id. An override can make two runs of a sweep the same run."""
    first: dict[str, P] = {}
    for plan in plans:
        if (kept := first.setdefault(plan.id, plan)) is not plan:
            _log.info("%s has the same settings as %s: one run.", plan.node.label, kept.node.label)
    return list(first.values())


def is_unfinished(plan: AnyPlan, options: LaunchOptions) -> bool:
    if isinstance(plan, Choice | Waiting):
        return isinstance(plan, Waiting)
    if isinstance(plan, ArtifactPlan):
        return not is_built(plan.folder, plan.folder.status().record)
    rewinds = options.step_of(plan) is not None
    return rewinds or plan.provisional or plan.folder.status().state not in FINAL_STATES


def lacks_tokens(site: Site, plan: AnyPlan, options: LaunchOptions) -> bool:
    tokens = tokenizing_of(plan)
    return bool(tokens and is_unfinished(plan, options) and not is_ready(site, tokens))


def jobs_for(
    site: Site, plans: Sequence[Workable], options: LaunchOptions, history: History
) -> list[Job]:
    """It raises before it has written anything for any of them."""
    pending = [one for one in distinct(plans) if is_unfinished(one, options)]
    explain_skipped(plans, pending, options)
    for one in pending:
        _check_resumable(one, options.step_of(one))
        for line in history.explain(one) if options.explains else ():
            _log.info("%s", line)
    runs = runs_among(pending)
    for one in runs:
        check_model(one.run)
    if runs and token_cache(site).home:
        site.store.check_writable()
    _prepare_data(site, runs, options)
    started = [one for one in pending if options.trains or isinstance(one, ArtifactPlan)]
    if started:
        site.store.check_writable()
    jobs = [make_job(site, p, step=options.step_of(p), stop_at=options.stop_at) for p in started]
    for one in started:
        one.folder.store.clear_stop_request(one.id, made_before=options.launched)
        if isinstance(one.node, Evaluate) and (kept := checkpoint_at(one.node.model)):
            with contextlib.suppress(OSError):  # A run that we cannot write to is left alone.
                kept[0].checkpoints.protect(kept[1], one.id)
        if isinstance(one, Plan) and one.parent:
            one.parent.protect(one.id)
    finished = {one.id: one for one in runs_among(plans)}
    return jobs + [
        make_job(site, one, action="export", step=step)
        for one in finished.values()
        if one.id not in {other.id for other in pending}
        for step in _lacking_exports(one)
    ]


def check_model(run: Run) -> None:
    check_shapes(run)
    check_weights(run)
    check_vocabulary(run, objective_of(run).reads_plain_text)


def note_large_sources(site: Site, plans: Iterable[AnyPlan]) -> None:
    """So that `status`, on any machine, finds the ids without reading them."""
    large = {
        source.path: one.inputs[split]
        for one in plans
        if isinstance(one, Plan | TokensPlan)
        for split, source in one.run.data.sources.items()
        if source.is_large
    }
    for path, sha256 in large.items():
        if site.store.source_digest(path) != sha256:
            site.store.note_source(path, sha256)


def explain_skipped(
    plans: Sequence[Workable], pending: Sequence[Workable], options: LaunchOptions
) -> None:
    ids = {one.id for one in pending}
    if skipped := [one for one in plans if one.id not in ids]:
        _log.info("Already finished: %s.", ", ".join(one.node.label for one in skipped))
    if options.placed and runs_among(skipped):
        _log.warning(
            "warning: %s is not part of a run's id, so it starts no new run. Add --suffix NAME "
            "to train a copy with it.",
            ", ".join(options.placed),
        )


def _lacking_exports(plan: Plan) -> list[int]:
    """Those that are damaged, or were deleted or broken off, and can be made again."""
    record = plan.folder.status().record
    if not (record and record["state"] == "done" and plan.run.is_exported):
        return []
    last, kept = plan.run.train.total_steps, plan.folder.checkpoints.steps()
    steps = [] if "hf" in record["exports"] else [last]
    for name, export in record["exports"].items():
        is_wanted = name == "hf" or (plan.folder.location / name).exists()
        can_mend = name == "hf" or export["step"] in kept
        if is_wanted and (faults := export_faults(plan.folder, record, name)):
            fix = "It is made again." if can_mend else "Its checkpoint is gone: delete it."
            _log.warning("warning: %s %s", faults[0], fix)
            steps += [export["step"]] if can_mend else []
        elif is_wanted and can_mend and _has_lost_its_base(plan, name):
            _log.info("The base of %s's adapter has moved. It is exported again.", plan.run.label)
            steps.append(export["step"])
    return steps


def _has_lost_its_base(plan: Plan, export: str) -> bool:
    """PEFT finds the weights under an adapter by their full path."""
    config = plan.folder.location / export / "adapter" / "adapter_config.json"
    if not plan.run.adapter or not config.exists():
        return False
    base = json.loads(config.read())["base_model_name_or_path"]
    return bool(StoredPath.parse(base)) and not Location.parse(base).exists()


def _check_resumable(plan: Workable, from_step: int | None) -> None:
    record = plan.folder.read_record()  # Raises if it is damaged, or from a newer harness.
    if isinstance(plan, ArtifactPlan):
        is_done = record and record["state"] == "done"
        faults = output_faults(plan.folder, record) if record and is_done else []
        for fault in (one for one in faults if one.why == STRAY):
            raise InputError(f"{fault} Move it away: building {plan.node.name} would delete it.")
        for fault in faults[:1]:
            _log.warning("warning: %s It is made again.", fault)
        return
    shelf = plan.folder.checkpoints
    if from_step is not None:
        shelf.choose(from_step)
        for step in shelf.steps():
            if step > from_step and (readers := shelf.readers(step)):
                raise InputError(
                    f"--from-step would delete step {step} of {plan.run.label}, which the node "
                    f"{readers[0]} has read. Train a copy instead, with --suffix NAME."
                )
        if live_status(plan.folder).state == "running":
            raise InputError(f"{plan.run.label} is running. Stop it before you use --from-step.")
    resumes = max(shelf.steps(), default=0) if from_step is None else from_step
    status = plan.folder.status()
    mark = shelf.curve_mark(resumes) if resumes and status.state != "running" else None
    if why := mark and curve_fault(plan.folder.metrics, mark):
        _log.warning("warning: %s", Fault(str(plan.folder.metrics), why))
    if status.state != "running" and status.step > resumes:
        _log.info(
            "%s had reached step %d, and goes on from its checkpoint of step %d.",
            *(plan.run.label, status.step, resumes),
        )
    for setting in filter(plan.run.get, ("execution.profiler.start", "execution.capture_step")):
        if plan.run.get(setting) <= resumes:
            raise InputError(f"{plan.run.label} resumes after step {resumes}. Raise {setting}.")


def _check_tokens_are_learnable(site: Site, plan: Plan) -> None:
    from pinfold.models import untrained  # It imports NumPy, which planning does without.

    if ids := untrained.frozen_untrained_ids(plan.run):
        data = objective_of(plan.run, token_cache(site)).prepare(plan.inputs)
        untrained.require_learnable(plan.run, data, ids)


def _prepare_data(site: Site, plans: Sequence[Plan], options: LaunchOptions) -> None:
    """Tokenize and check every run's data, before the first of them trains."""
    for one in plans:
        if one.tokenizing:
            described = one.tokenizing.folder.record()["data"]
        else:
            data = objective_of(one.run, token_cache(site)).prepare(one.inputs)
            described = data.describe(None)
        if one.run.adapter:
            _check_tokens_are_learnable(site, one)
        if all(map(is_trained_on, described)) and one.run.label not in options.scored:
            _log.warning("warning: %s has no data.validation to evaluate on.", one.run.label)
        for line in (line for line in describe_data(one.run, described) if line not in site.said):
            site.said.add(line)
            _log.info("%s", line)
