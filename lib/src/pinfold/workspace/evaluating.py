"""The verbs `evaluate` and `sample`. Each makes an evaluation for every model, and no run."""

import dataclasses
import itertools
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict, cast

from pinfold.analysis.plots import check_plot_file, plot_scores
from pinfold.analysis.tables import printable
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.graph import collect
from pinfold.graph.planning.plans import AnyPlan
from pinfold.graph.planning.resolver import Resolver
from pinfold.graph.scheduling.executor import Launch, launch
from pinfold.nodes.evaluate.plan.models import model_name, run_at
from pinfold.nodes.evaluate.spec import Evaluate, Samples
from pinfold.nodes.train.plan.plans import runs_among
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError
from pinfold.spec.node import Node, split_reference
from pinfold.spec.paths import from_here
from pinfold.store.outputs import relocated
from pinfold.store.runs import FINAL_STATES, RUN_ID, NodeFolder, is_artifact
from pinfold.store.scores import ScoredRow
from pinfold.workspace.experiment import Experiment, NoModelError
from pinfold.workspace.result import unless_interrupted
from pinfold.workspace.results import Results, evaluations_among, ranked_by, results_of, with_scores
from pinfold.workspace.selection import PickedNodes, Wanted

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Subject:
    """A model to score or to sample from."""

    name: str
    path: str
    step: int | None = None
    id: str | None = None
    """The id of the run that trained the model, if there is one."""


@dataclasses.dataclass(frozen=True)
class _Asked:
    """Which models a verb is asked to work on, beside the runs that are picked."""

    models: Sequence[str]
    step: int | None
    all_steps: bool

    @property
    def names_steps(self) -> bool:
        return self.all_steps or self.step is not None


class WrittenSample(TypedDict):
    name: str
    id: str
    prompt: str
    text: str
    tokens: list[int]
    stopped: bool
    # Only if log-probabilities were asked for.
    log_probs: NotRequired[list[float]]
    top_log_probs: NotRequired[list[list[tuple[int, float]]]]
    stop_reason: NotRequired[str]
    stop_log_prob: NotRequired[float | None]


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class SampleResults(Results):
    samples: list[WrittenSample]


def evaluate(
    workspace: Experiment,
    nodes: Wanted,
    *,
    sets: Mapping[str, Any] | None = None,
    models: Sequence[str] = (),
    step: int | None = None,
    all_steps: bool = False,
    rows: int | None = None,
    seq_len: int | None = None,
    baseline: str | None = None,
    rank_by: tuple[str, bool] | None = None,
    plot: str | None = None,
) -> Results:
    """Score finished runs or other `models`, and compare them. It never trains.

    `sets` are as `Evaluate` takes them. The default is the sets of the evaluations among the nodes.
    """
    check_plot_file(plot)
    asked = _Asked(models, step, all_steps)
    changes = {name: value for name, value in (("rows", rows), ("seq_len", seq_len)) if value}
    with workspace.picking(nodes, "evaluate") as picked:
        plans, known = _picked(picked, asked), picked.whole_graph().nodes
        if sets or models or asked.names_steps:
            evaluations = [Evaluate(name="scores", model="any", **sets)] if sets else _own(known)
            unique = {
                repr(node.replace(name="any", model="any", step=None)): node for node in evaluations
            }
            templates = [node.replace(**changes) for node in unique.values()]
            wanted = _for_each(_subjects(picked, plans, asked), templates, "scores")
        else:
            # Changed evaluations get new names, since other nodes may depend on the originals.
            ending = "".join(f"-{name}{value}" for name, value in changes.items())
            wanted = {
                node.name + ending: node.replace(name=node.name + ending, **changes)
                for node in _ready(picked, plans)
            }
        ended = _launch(picked, known | wanted, wanted, explains=wanted.items() <= known.items())
        results = _results(picked, ended, plans)
        results = with_scores(results, ended.plans.values(), baseline=baseline)
        if rank_by:
            results = ranked_by(results, picked.context, plans.values(), *rank_by)
    if plot and (scores := [score for score in results.scores or () if score["is_headline"]]):
        plot_scores(plot, scores)
    return unless_interrupted(results, ended.is_interrupted)


def sample(
    workspace: Experiment,
    nodes: Wanted,
    prompts: Samples,
    *,
    models: Sequence[str] = (),
    step: int | None = None,
    all_steps: bool = False,
    seq_len: int | None = None,
) -> SampleResults:
    """Return what finished runs or other `models` write after some prompts."""
    asked = _Asked(models, step, all_steps)
    template = Evaluate(name="samples", model="any", samples={"prompts": prompts}, seq_len=seq_len)
    with workspace.picking(nodes, "sample") as picked:
        plans = _picked(picked, asked)
        subjects = _subjects(picked, plans, asked)
        wanted = _for_each(subjects, [template], "samples")
        ended = _launch(picked, wanted, wanted, explains=False)
        results = _results(picked, ended, plans)
    samples = [
        _written(subject.name, subject.id or evaluation.model[:16], row, number)
        for subject, name in zip(subjects, wanted, strict=True)
        for evaluation in evaluations_among([ended.plans[name]])
        for row in evaluation.rows("samples.prompts")
        for number in range(len(row["texts"]))
    ]
    is_whole = results.succeeded and not ended.is_interrupted
    text = "\n\n".join([*map(_shown, samples), *([] if is_whole else [results.text])])
    sampled = SampleResults(**vars(dataclasses.replace(results, text=text)), samples=samples)
    return unless_interrupted(sampled, ended.is_interrupted)


def _written(name: str, model_id: str, row: ScoredRow, number: int) -> WrittenSample:
    """Return one of a row's samples. The row has a list of each field, over its samples."""
    keys = ("tokens", "stopped", *sorted(WrittenSample.__optional_keys__))
    fields = {key: row[key][number] for key in keys if key in row}
    named = {"name": name, "id": model_id, "prompt": row["prompt"], "text": row["texts"][number]}
    return cast(WrittenSample, named | fields)


def _shown(sample: WrittenSample) -> str:
    heading = f"==> {sample['name']}: {printable(sample['prompt'])} <=="
    text = "".join(part if part in "\n\t" else printable(part) for part in sample["text"])
    return f"{heading}\n{text}" + ("" if sample["stopped"] else " […]")


def _picked(picked: PickedNodes, asked: _Asked) -> dict[str, AnyPlan]:
    """Return the picked plans. With --model, there are none unless --only names some."""
    return {} if asked.models and not picked.selection.only else picked.everything()


def _subjects(picked: PickedNodes, plans: Mapping[str, AnyPlan], asked: _Asked) -> list[_Subject]:
    subjects = list[_Subject]()
    if asked.all_steps and asked.step is not None:
        raise InputError("Give either --step or --all-steps.")

    def add_run(name: str, folder: NodeFolder, step: int | None) -> None:
        steps = folder.checkpoints.steps() if asked.all_steps else [step]
        last, path = folder.record()["steps"], str(folder.location)
        for kept_step in steps:
            label = name if kept_step in (None, last) else f"{name}-step{kept_step}"
            subjects.append(_Subject(label, path, kept_step, folder.location.name))

    def add(path: str) -> None:
        if run := run_at(picked.context, path):
            add_run(run[1]["name"], run[0], run[2] if asked.step is None else asked.step)
        else:
            subjects.append(_Subject(model_name(path), path))

    for model in asked.models:
        add(model if RUN_ID.fullmatch(model) else from_here(model))
    lacking = []
    for plan in plans.values():
        status = plan.folder.status()
        if plan.passes_on and picked.selection.only and (record := status.record):
            if "scored" in record:
                add(relocated(record["spec"]["model"], picked.context.store))
            elif not is_artifact(record):
                add_run(plan.passes_on[0], plan.folder, asked.step)
        elif isinstance(plan.node, Run):
            if status.state == "done" or (asked.names_steps and plan.folder.checkpoints.steps()):
                add_run(plan.node.label, plan.folder, asked.step)
            else:
                lacking.append(f"{plan.node.label} ({status.state})")
    if not subjects:
        listed = f": {', '.join(lacking)}" if lacking else ""
        raise NoModelError(
            f"No run has finished{listed}. Train first, give the "
            "options that they were run with, or name a model with --model: `status` lists the ids "
            "of earlier runs."
        )
    if lacking:
        _log.warning("warning: left out, as not finished: %s.", ", ".join(lacking))
    return list({(subject.path, subject.name): subject for subject in subjects}.values())


def _for_each(
    subjects: Iterable[_Subject], templates: Iterable[Evaluate], ending: str
) -> dict[str, Node]:
    nodes: dict[str, Node] = {}
    for subject, template in itertools.product(subjects, templates):
        name = f"{subject.name[:100]}-{ending}"
        if name in nodes:
            name += f"-{len(nodes) + 1}"
        nodes[name] = template.replace(name=name, model=subject.path, step=subject.step)
    return nodes


def _own(known: Mapping[str, Node]) -> list[Evaluate]:
    if not (evaluations := [node for node in known.values() if isinstance(node, Evaluate)]):
        raise InputError(
            "There is nothing to score. Give --text, --task, --pairs, --answers or --benchmark, or "
            "return a pinfold.Evaluate from launch.py."
        )
    return evaluations


def _ready(picked: PickedNodes, picked_plans: Mapping[str, AnyPlan]) -> list[Evaluate]:
    """Return the experiment's evaluations that are picked, or whose runs are, once trained."""
    graph, context = picked.whole_graph(), picked.context
    evaluations = {node.name: node for node in _own(graph.nodes)}
    model_of = {
        n: split_reference(node.references.get("model", ""))[0] for n, node in evaluations.items()
    }
    if not (names := [n for n in evaluations if n in picked_plans or model_of[n] in picked_plans]):
        raise InputError(
            f"--only picks no evaluation, and no run of one: {', '.join(evaluations)}."
        )
    plans = Resolver(context, graph, "recall").plan_all()
    runs = (name for name, node in graph.nodes.items() if isinstance(node, Run))
    untrained = {name for name in runs if plans[name].folder.status().state not in FINAL_STATES}
    dependencies = {name: graph.with_all_they_need([name]) for name in names}
    if not (ready := [name for name in names if not untrained & dependencies[name]]):
        raise InputError(
            "No evaluation's model has been trained. Train first, or give the options that they "
            "were run with."
        )
    if waiting := [name for name in names if name not in ready]:
        _log.warning("warning: left out, as their models are not trained: %s.", ", ".join(waiting))
    return [evaluations[name] for name in ready]


def _launch(
    picked: PickedNodes, known: Mapping[str, Node], wanted: Iterable[str], explains: bool
) -> Launch:
    names = list(wanted)
    known = {**collect([known[name] for name in names])[0], **known}
    graph = picked.graph().narrowed(names, known)
    return launch(
        picked.context, graph, LaunchOptions(time.time(), trains=False, explains=explains)
    )


def _results(picked: PickedNodes, ended: Launch, plans: Mapping[str, AnyPlan]) -> Results:
    """Return the results of a launch and the picked runs. The text shows only the artifacts."""
    made = {name: plan for name, plan in ended.plans.items() if not isinstance(plan.node, Run)}
    results = results_of(picked.context, made, ended.failures)
    runs = list(map(picked.describe, runs_among(plans.values())))
    built = (node for node in results.artifacts if node["kind"] == "function")
    succeeded = all(node["state"] == "done" for node in built)
    return Results(nodes=[*runs, *results.nodes], text=results.text, succeeded=succeeded)
