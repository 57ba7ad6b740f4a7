"""Where a graph's nodes stand, as JSON and as text, with their ranking and their scores."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pinfold.analysis.artifacts import artifacts_table
from pinfold.analysis.ranking import RankedRecipe, RunWithFacts, ranking, ranking_text
from pinfold.analysis.runs import results_table
from pinfold.analysis.scaling.predictions import LeftOutSize
from pinfold.analysis.scores import (
    Comparison,
    ModelScore,
    by_model,
    compare_all,
    describe_scores,
    scores_text,
)
from pinfold.analysis.summary import NodeSummary
from pinfold.graph.context import LaunchContext
from pinfold.graph.describing import describe, describe_all, status_after
from pinfold.graph.planning.plans import AnyPlan, workable_among
from pinfold.graph.scheduling.background import BackgroundLauncher
from pinfold.nodes.evaluate.spec import Evaluate
from pinfold.nodes.train.plan.plans import RunPlan, runs_among
from pinfold.project.ids.differences import facts
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.node import Node
from pinfold.store.scores import Evaluation, ScoreIndex, evaluations_in, without_superseded
from pinfold.workspace.result import Result


@dataclass(frozen=True, kw_only=True, repr=False)
class Results(Result):
    """The state of some nodes. `results[node]` or `results[name]` gives one node's summary.

    A field that is None does not apply to the verb, and is left out of the JSON.
    """

    nodes: list[NodeSummary]
    ranking: list[RankedRecipe] | None = None
    """The finished runs from best to worst, with those that differ only in seeds together."""
    scores: list[ModelScore] | None = None
    comparisons: list[Comparison] | None = None
    launcher: BackgroundLauncher | None = None
    """The launcher that goes on in the background."""
    left_out: LeftOutSize | None = None
    """How well a ladder's smaller rungs predict its largest."""

    @property
    def runs(self) -> list[NodeSummary]:
        return [node for node in self.nodes if node["kind"] == "run"]

    @property
    def artifacts(self) -> list[NodeSummary]:
        return [node for node in self.nodes if node["kind"] != "run"]

    @property
    def unfinished(self) -> list[NodeSummary]:
        """The nodes that are not `done`, except diverged runs that another node has left out."""
        excused = {name for node in self.nodes for name in node.get("left_out", ())}
        return [
            node for node in self.nodes if node["state"] != "done" and node["name"] not in excused
        ]

    def __getitem__(self, node: Node | str) -> NodeSummary:
        name = node if isinstance(node, str) else node.label
        for summary in self.nodes:
            if summary["name"] == name:
                return summary
        choices = list_choices(name, [summary["name"] for summary in self.nodes])
        raise InputError(f"There is no node {name!r} in these results. {choices}")

    def __iter__(self) -> Iterator[NodeSummary]:
        return iter(self.nodes)

    def __contains__(self, node: Node | str) -> bool:
        return (node if isinstance(node, str) else node.label) in [item["name"] for item in self]

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        extras = {
            name: value for name, value in fields.items() if value is not None and name != "nodes"
        }
        return {"runs": self.runs, "artifacts": self.artifacts, **extras}


def results_of(
    context: LaunchContext, plans: Mapping[str, AnyPlan], failures: Mapping[str, str] | None = None
) -> Results:
    """Describe the planned nodes. `failures` gives, by id, errors that a record may lack."""
    statuses = {
        name: status_after(plan, (failures or {}).get(plan.id)) for name, plan in plans.items()
    }
    nodes = describe_all(context, plans, statuses)
    return summarized(list(plans.values()), nodes)


def summarized(
    plans: Sequence[AnyPlan], nodes: Sequence[NodeSummary], closing: str = ""
) -> Results:
    planned = runs_among(plans)
    summaries = [node for plan, node in zip(plans, nodes, strict=True) if isinstance(plan, RunPlan)]
    ranked = _rank(planned, summaries)
    results = Results(nodes=list(nodes), ranking=ranked)
    # A search or a comparison has its own conclusion, which a ranking of single seeds would blur.
    grown = {name for node in nodes for name in node.get("grown", ())}
    if grown:
        own = [
            (p, run)
            for p, run in zip(planned, summaries, strict=True)
            if not {p.run.name, p.run.label} & grown
        ]
        planned, summaries = [plan for plan, _ in own], [run for _, run in own]
        ranked = _rank(planned, summaries)
    closing = closing or task_summary(planned, summaries) or ranking_text(ranked)
    parts = [artifacts_table(results.artifacts)] if results.artifacts else []
    parts += [results_table(results.runs, closing)] if results.runs else []
    return dataclasses.replace(results, text="\n\n".join(reversed(parts) if grown else parts))


def evaluations_among(plans: Iterable[AnyPlan]) -> list[Evaluation]:
    """Return the plans' finished evaluations, each under its model's current name."""
    planned = (plan for plan in workable_among(plans) if isinstance(plan.node, Evaluate))
    evaluations = (
        Evaluation.read(p.folder, p.header.get("scored", {}).get("name")) for p in planned
    )
    return list(filter(None, evaluations))


def current_among(
    context: LaunchContext, plans: Sequence[AnyPlan], evaluations: Sequence[Evaluation]
) -> list[Evaluation]:
    """Return the evaluations that nothing has superseded. Those of the plans take precedence.

    An earlier version of a planned node is left out, even if the planned node has yet to be made.
    """
    names, ids = {plan.node.name for plan in plans}, {plan.id for plan in plans}
    kept = [
        evaluation
        for evaluation in evaluations
        if evaluation.record["id"] in ids
        or (evaluation.record.get("experiment"), evaluation.record["name"] in names)
        != (context.project.name, True)
    ]
    return without_superseded([*kept, *evaluations_among(plans)])


def with_scores(
    results: Results, plans: Iterable[AnyPlan], compares: bool = True, baseline: str | None = None
) -> Results:
    """Add the scores of the plans' evaluations, and with `compares` compare the models.

    Comparing is optional because it reads every row.
    """
    if not (models := by_model(evaluations_among(plans))):
        return results
    comparisons = compare_all(models, baseline) if compares else []
    text = "\n\n".join(filter(None, [results.text, scores_text(models, comparisons)]))
    return dataclasses.replace(
        results,
        text=text,
        scores=describe_scores(models),
        comparisons=comparisons if compares else None,
    )


def ranked_by(
    results: Results, context: LaunchContext, plans: Iterable[AnyPlan], metric: str, highest: bool
) -> Results:
    """Rank the runs by a metric of training, or of any evaluation of them in the store."""
    plans, runs = list(plans), list[RunWithFacts]()
    index = ScoreIndex(current_among(context, plans, evaluations_in(context.store)))
    for plan in runs_among(plans):
        if record := plan.folder.status().record:
            run, run_facts = describe(context, plan), facts(record)
            run_facts["scored"] = index.measures(plan.folder, record)
            runs.append(
                {
                    **run,
                    "final": run["final"] | index.final(plan.folder, record),
                    "facts": run_facts,
                }
            )
    if not (ranked := ranking(runs, {metric: highest})):
        names = (n for run in runs for n in run["final"] if not n.endswith(("stderr", "count")))
        raise InputError(
            f"No finished run has {metric}. {list_choices(metric, dict.fromkeys(names))}"
        )
    text = "\n\n".join(filter(None, [results.text, ranking_text(ranked)]))
    return dataclasses.replace(results, text=text, ranking=ranked)


def task_summary(plans: Sequence[RunPlan], runs: Sequence[NodeSummary]) -> str:
    """Return a torch task's own summary of its finished runs, if they share one task."""
    done = [
        (p.run.torch, run) for p, run in zip(plans, runs, strict=True) if run["state"] == "done"
    ]
    if len({torch and torch.task for torch, _ in done}) != 1 or not (first := done[0][0]):
        return ""
    # A run that is picked by its id may be older than the task's code.
    with contextlib.suppress(InputError):
        return first.load().summary([{**run, "options": t and t.options} for t, run in done])
    return ""


def _rank(plans: Sequence[RunPlan], runs: Sequence[NodeSummary]) -> list[RankedRecipe]:
    all_facts = [facts({"spec": plan.run.to_dict(), "inputs": plan.inputs}) for plan in plans]
    return ranking(
        [{**run, "facts": run_facts} for run, run_facts in zip(runs, all_facts, strict=True)]
    )
