"""The verbs `evaluate` and `sample`. Each makes an evaluation for every model, and no run."""

import dataclasses
import itertools
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from pinfold.analysis.plots import check_plot_file, plot_scores
from pinfold.analysis.tables import printable
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.graph import Graph, collect
from pinfold.graph.planning.plans import AnyPlan
from pinfold.graph.planning.resolver import Resolver
from pinfold.graph.scheduling.executor import Launch, launch
from pinfold.nodes.evaluate.plan.models import model_name, run_at
from pinfold.nodes.evaluate.spec import Evaluate, Samples
from pinfold.nodes.select.choosing import Choice
from pinfold.nodes.train.plan.plans import runs_among
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError
from pinfold.spec.node import Node, split_reference
from pinfold.spec.paths import from_here
from pinfold.store.outputs import relocated
from pinfold.store.runs import FINAL_STATES, RUN_ID, NodeFolder, is_artifact
from pinfold.workspace.experiment import Experiment, NoModelError
from pinfold.workspace.result import unless_interrupted
from pinfold.workspace.results import Results, evaluations_among, ranked_by, results_of, with_scores
from pinfold.workspace.selection import PickedNodes, Wanted

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Subject:
    name: str
    path: str
    step: int | None = None
    id: str | None = None
    """Of its run."""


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
    with workspace.picking(nodes, "evaluate") as selection:
        picked, known = _picked(selection, asked), selection.whole_graph().nodes
        if sets or models or asked.names_steps:
            own = [Evaluate(name="scores", model="any", **sets)] if sets else _own(known)
            unlike = {repr(node.replace(name="any", model="any", step=None)): node for node in own}
            templates = [node.replace(**changes) for node in unlike.values()]
            wanted = _for_each(_subjects(selection, picked, asked), templates, "scores")
        else:
            # Under other names, since other nodes may depend on them as they are.
            ending = "".join(f"-{name}{value}" for name, value in changes.items())
            wanted = {
                node.name + ending: node.replace(name=node.name + ending, **changes)
                for node in _ready(selection, picked)
            }
        ended = _launch(selection, known | wanted, wanted, explains=wanted.items() <= known.items())
        results = _results(selection, ended, picked)
        results = with_scores(results, ended.plans.values(), baseline=baseline)
        if rank_by:
            results = ranked_by(results, selection.site, picked.values(), *rank_by)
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
    with workspace.picking(nodes, "sample") as selection:
        picked = _picked(selection, asked)
        subjects = _subjects(selection, picked, asked)
        wanted = _for_each(subjects, [template], "samples")
        ended = _launch(selection, wanted, wanted, explains=False)
        results = _results(selection, ended, picked)
    samples = [
        WrittenSample(
            name=subject.name,
            id=subject.id or evaluation.model[:16],
            prompt=row["prompt"],
            text=text,
            tokens=tokens,
            stopped=stopped,
        )
        for subject, name in zip(subjects, wanted, strict=True)
        for evaluation in evaluations_among([ended.plans[name]])
        for row in evaluation.rows("samples.prompts")
        for text, tokens, stopped in zip(row["texts"], row["tokens"], row["stopped"], strict=True)
    ]
    is_whole = results.succeeded and not ended.is_interrupted
    text = "\n\n".join([*map(_shown, samples), *([] if is_whole else [results.text])])
    sampled = SampleResults(**vars(dataclasses.replace(results, text=text)), samples=samples)
    return unless_interrupted(sampled, ended.is_interrupted)


def _shown(sample: WrittenSample) -> str:
    heading = f"==> {sample['name']}: {printable(sample['prompt'])} <=="
    text = "".join(part if part in "\n\t" else printable(part) for part in sample["text"])
    return f"{heading}\n{text}" + ("" if sample["stopped"] else " […]")


def _picked(selection: PickedNodes, asked: _Asked) -> dict[str, AnyPlan]:
    """With --model, the experiment's runs are taken only if --only names them."""
    return {} if asked.models and not selection.selection.only else selection.everything()


def _subjects(
    selection: PickedNodes, picked: Mapping[str, AnyPlan], asked: _Asked
) -> list[_Subject]:
    found = list[_Subject]()
    if asked.all_steps and asked.step is not None:
        raise InputError("Give either --step or --all-steps.")

    def add_run(name: str, folder: NodeFolder, step: int | None) -> None:
        steps = folder.checkpoints.steps() if asked.all_steps else [step]
        last, path = folder.record()["steps"], str(folder.location)
        for one in steps:
            label = name if one in (None, last) else f"{name}-step{one}"
            found.append(_Subject(label, path, one, folder.location.name))

    def add(path: str) -> None:
        if run := run_at(selection.site, path):
            add_run(run[1]["name"], run[0], run[2] if asked.step is None else asked.step)
        else:
            found.append(_Subject(model_name(path), path))

    for given in asked.models:
        add(given if RUN_ID.fullmatch(given) else from_here(given))
    lacking = []
    for plan in picked.values():
        status = plan.folder.status()
        if isinstance(plan, Choice) and selection.selection.only and (record := status.record):
            if "scored" in record:
                add(relocated(record["spec"]["model"], selection.site.store))
            elif not is_artifact(record):
                add_run(plan.winner, plan.folder, asked.step)
        elif isinstance(plan.node, Run):
            if status.state == "done" or (asked.names_steps and plan.folder.checkpoints.steps()):
                add_run(plan.node.label, plan.folder, asked.step)
            else:
                lacking.append(f"{plan.node.label} ({status.state})")
    if not found:
        listed = f": {', '.join(lacking)}" if lacking else ""
        raise NoModelError(
            f"No run has finished{listed}. Train first, give the "
            "options that they were run with, or name a model with --model: `status` lists the ids "
            "of earlier runs."
        )
    if lacking:
        _log.warning("warning: left out, as not finished: %s.", ", ".join(lacking))
    return list({(one.path, one.name): one for one in found}.values())


def _for_each(
    subjects: Iterable[_Subject], kinds: Iterable[Evaluate], ending: str
) -> dict[str, Node]:
    nodes: dict[str, Node] = {}
    for one, like in itertools.product(subjects, kinds):
        name = f"{one.name[:100]}-{ending}"
        if name in nodes:
            name += f"-{len(nodes) + 1}"
        nodes[name] = like.replace(name=name, model=one.path, step=one.step)
    return nodes


def _own(known: Mapping[str, Node]) -> list[Evaluate]:
    if not (own := [one for one in known.values() if isinstance(one, Evaluate)]):
        raise InputError(
            "There is nothing to score. Give --text, --task, --pairs, --answers or --benchmark, or "
            "return a pinfold.Evaluate from launch.py."
        )
    return own


def _ready(selection: PickedNodes, picked: Mapping[str, AnyPlan]) -> list[Evaluate]:
    """The experiment's evaluations that are picked, or whose runs are, once those are trained."""
    graph, site = selection.whole_graph(), selection.site
    own = {one.name: one for one in _own(graph.nodes)}
    model_of = {n: split_reference(one.references.get("model", ""))[0] for n, one in own.items()}
    if not (names := [name for name in own if name in picked or model_of[name] in picked]):
        raise InputError(f"--only picks no evaluation, and no run of one: {', '.join(own)}.")
    plans = Resolver(site, graph, "recall").plan_all()
    runs = (name for name, node in graph.nodes.items() if isinstance(node, Run))
    untrained = {name for name in runs if plans[name].folder.status().state not in FINAL_STATES}
    behind = {name: Graph.of(graph.nodes, [name], site.project.name).nodes for name in names}
    if not (ready := [name for name in names if not untrained.intersection(behind[name])]):
        raise InputError(
            "No evaluation's model has been trained. Train first, or give the options that they "
            "were run with."
        )
    if waiting := [name for name in names if name not in ready]:
        _log.warning("warning: left out, as their models are not trained: %s.", ", ".join(waiting))
    return [own[name] for name in ready]


def _launch(
    selection: PickedNodes, known: Mapping[str, Node], wanted: Iterable[str], explains: bool
) -> Launch:
    names = list(wanted)
    known = {**collect([known[name] for name in names])[0], **known}
    graph = Graph.of(known, names, selection.site.project.name)
    return launch(
        selection.site, graph, LaunchOptions(time.time(), trains=False, explains=explains)
    )


def _results(selection: PickedNodes, ended: Launch, picked: Mapping[str, AnyPlan]) -> Results:
    """Only the artifacts are printed."""
    made = {name: plan for name, plan in ended.plans.items() if not isinstance(plan.node, Run)}
    results = results_of(selection.site, made, ended.failures)
    runs = list(map(selection.describe, runs_among(picked.values())))
    built = (node for node in results.artifacts if node["kind"] != "best")
    succeeded = all(node["state"] == "done" for node in built)
    return Results(nodes=[*runs, *results.nodes], text=results.text, succeeded=succeeded)
