"""The verbs `evaluate` and `sample`. Each makes an evaluation for every model, and no run."""

import dataclasses
import itertools
import logging
import time
from collections.abc import Iterable, Mapping

from pinfold.analysis.plots import check_plot_file, plot_scores
from pinfold.analysis.tables import printable
from pinfold.cli.command import INTERRUPTED, Result
from pinfold.cli.selection import Selection
from pinfold.cli.sets import from_here, ranking_asked, samples_from, sets_from
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.graph import Graph, collect
from pinfold.graph.planning.plans import AnyPlan
from pinfold.graph.planning.resolver import Resolver
from pinfold.graph.scheduling.executor import Launch, launch
from pinfold.nodes.evaluate.plan.models import model_name, run_at
from pinfold.nodes.evaluate.spec import Evaluate
from pinfold.nodes.select.choosing import Choice
from pinfold.nodes.train.plan.plans import runs_among
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import InputError
from pinfold.spec.node import Node, split_reference
from pinfold.store.documents import Document
from pinfold.store.outputs import relocated
from pinfold.store.runs import FINAL_STATES, RUN_ID, NodeFolder, is_artifact
from pinfold.workspace.results import Results, evaluations_among, ranked_by, results_of, with_scores

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Subject:
    name: str
    path: str
    step: int | None = None
    id: str | None = None
    """Of its run."""


def evaluate(selection: Selection) -> Result:
    options = selection.options
    check_plot_file(options["plot"])
    asked = ranking_asked(options)
    sets, picked = sets_from(options), _picked(selection)
    changes = {name: options[name] for name in ("rows", "seq_len") if options[name]}
    known = selection.whole_graph().nodes
    if sets or options["model"] or options["all_steps"] or options["step"] is not None:
        models = [Evaluate(name="scores", model="any", **sets)] if sets else _own(known)
        kinds = {repr(one.replace(name="any", model="any", step=None)): one for one in models}
        like = [one.replace(**changes) for one in kinds.values()]
        nodes = _for_each(_subjects(selection, picked), like, "scores")
    else:
        # Under other names, since other nodes may depend on them as they are.
        ending = "".join(f"-{name}{value}" for name, value in changes.items())
        ready = (
            one.replace(name=one.name + ending, **changes) for one in _ready(selection, picked)
        )
        nodes = {one.name: one for one in ready}
    ended = _launch(selection, known | nodes, nodes, explains=nodes.items() <= known.items())
    results = _results(selection, ended, picked)
    results = with_scores(results, ended.plans.values(), baseline=options["baseline"])
    if asked:
        results = ranked_by(results, selection.site, picked.values(), *asked)
    if options["plot"] and (
        scores := [s for s in results.extra.get("scores", ()) if s["is_headline"]]
    ):
        plot_scores(options["plot"], scores)
    return Result(results.text, results.to_dict(), _exit_code(ended, results))


def sample(selection: Selection) -> Result:
    options = selection.options
    sets, picked = {"prompts": samples_from(options)}, _picked(selection)
    like = Evaluate(name="samples", model="any", samples=sets, seq_len=options["seq_len"])
    subjects = _subjects(selection, picked)
    nodes = _for_each(subjects, [like], "samples")
    ended = _launch(selection, nodes, nodes, explains=False)
    results, samples = _results(selection, ended, picked), []
    for subject, name in zip(subjects, nodes, strict=True):
        for one in evaluations_among([ended.plans[name]]):
            origin = {"name": subject.name, "id": subject.id or one.model[:16]}
            samples += [
                origin | {"prompt": row["prompt"], "text": text, "tokens": ids, "stopped": stopped}
                for row in one.rows("samples.prompts")
                for text, ids, stopped in zip(
                    row["texts"], row["tokens"], row["stopped"], strict=True
                )
            ]
    exit_code = _exit_code(ended, results)
    text = "\n\n".join([*map(_shown, samples), *[results.text] * bool(exit_code)])
    return Result(text, results.to_dict() | {"samples": samples}, exit_code)


def _shown(sample: Document) -> str:
    heading = f"==> {sample['name']}: {printable(sample['prompt'])} <=="
    text = "".join(part if part in "\n\t" else printable(part) for part in sample["text"])
    return f"{heading}\n{text}" + ("" if sample["stopped"] else " […]")


def _picked(selection: Selection) -> dict[str, AnyPlan]:
    """With --model, the experiment's runs are taken only if --only names them."""
    return (
        {} if selection.options["model"] and not selection.options.only else selection.everything()
    )


def _subjects(selection: Selection, picked: Mapping[str, AnyPlan]) -> list[_Subject]:
    options, found = selection.options, list[_Subject]()
    if options["all_steps"] and options["step"] is not None:
        raise InputError("Give either --step or --all-steps.")
    by_step = options["all_steps"] or options["step"] is not None

    def add_run(name: str, folder: NodeFolder, step: int | None) -> None:
        steps = folder.checkpoints.steps() if options["all_steps"] else [step]
        last, path = folder.record()["steps"], str(folder.location)
        for one in steps:
            label = name if one in (None, last) else f"{name}-step{one}"
            found.append(_Subject(label, path, one, folder.location.name))

    def add(path: str) -> None:
        if run := run_at(selection.site, path):
            add_run(run[1]["name"], run[0], run[2] if options["step"] is None else options["step"])
        else:
            found.append(_Subject(model_name(path), path))

    for given in options["model"] or ():
        add(given if RUN_ID.fullmatch(given) else from_here(given))
    lacking = []
    for plan in picked.values():
        status = plan.folder.status()
        if isinstance(plan, Choice) and options.only and (record := status.record):
            if "scored" in record:
                add(relocated(record["spec"]["model"], selection.site.store))
            elif not is_artifact(record):
                add_run(plan.winner, plan.folder, options["step"])
        elif isinstance(plan.node, Run):
            if status.state == "done" or (by_step and plan.folder.checkpoints.steps()):
                add_run(plan.node.label, plan.folder, options["step"])
            else:
                lacking.append(f"{plan.node.label} ({status.state})")
    if not found:
        clash = " --model is this experiment's own option here: give --pinfold-model."
        raise InputError(
            f"No run has finished{': ' * bool(lacking)}{', '.join(lacking)}. Train first, give the "
            "options that they were run with, or name a model with --model: `status` lists the ids "
            "of earlier runs." + clash * ("model" in options.experiment)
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
        name += f"-{len(nodes) + 1}" * (name in nodes)
        nodes[name] = like.replace(name=name, model=one.path, step=one.step)
    return nodes


def _own(known: Mapping[str, Node]) -> list[Evaluate]:
    if not (own := [one for one in known.values() if isinstance(one, Evaluate)]):
        raise InputError(
            "There is nothing to score. Give --text, --task, --pairs, --answers or --benchmark, or "
            "return a pinfold.Evaluate from launch.py."
        )
    return own


def _ready(selection: Selection, picked: Mapping[str, AnyPlan]) -> list[Evaluate]:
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
    selection: Selection, known: Mapping[str, Node], wanted: Iterable[str], explains: bool
) -> Launch:
    names = list(wanted)
    known = {**collect([known[name] for name in names])[0], **known}
    graph = Graph.of(known, names, selection.site.project.name)
    return launch(
        selection.site, graph, LaunchOptions(time.time(), trains=False, explains=explains)
    )


def _results(selection: Selection, ended: Launch, picked: Mapping[str, AnyPlan]) -> Results:
    """Only the artifacts are printed."""
    made = {name: plan for name, plan in ended.plans.items() if not isinstance(plan.node, Run)}
    results = results_of(selection.site, made, ended.failures)
    runs = list(map(selection.describe, runs_among(picked.values())))
    return Results([*runs, *results.nodes], results.text)


def _exit_code(ended: Launch, results: Results) -> int:
    is_whole = all(one["state"] == "done" for one in results.artifacts if one["kind"] != "best")
    return INTERRUPTED if ended.is_interrupted else int(not is_whole)
