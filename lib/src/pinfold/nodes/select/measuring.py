"""Reading a metric from several nodes, and refusing nodes whose values cannot be compared."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pinfold.analysis.comparable import unlike
from pinfold.graph.kind import kind_of
from pinfold.graph.planning.plans import AnyPlan
from pinfold.graph.planning.resolver import Resolver
from pinfold.nodes.evaluate.spec import SET_KINDS
from pinfold.nodes.select.spec import Measuring
from pinfold.project.ids.differences import facts
from pinfold.spec.errors import InputError, list_choices
from pinfold.spec.node import Node
from pinfold.store.damage import record_faults
from pinfold.store.records import Record
from pinfold.store.runs import NodeFolder, is_artifact
from pinfold.store.scores import Evaluation


def measured_values(resolver: Resolver, judge: Measuring, names: Iterable[str]) -> dict[str, float]:
    """Return the metric of each of these ended nodes that has a finite value, if all are alike."""
    records = {name: record for name in names if (record := resolver.ended_record(name))}
    return checked_values(judge, {n: (resolver.folders[n], records[n]) for n in records})


def checked_values(
    judge: Measuring, candidates: Mapping[str, tuple[NodeFolder, Record]]
) -> dict[str, float]:
    records = {name: record for name, (_, record) in candidates.items()}
    finished = {name: record for name, record in records.items() if record["state"] == "done"}
    for name, record in finished.items():
        if fault := next(iter(record_faults(candidates[name][0], record)), None):
            raise InputError(f"{judge.name} cannot trust the result of {name}. {fault}")
        if judge.metric not in (final := record["final"]):
            choices = list_choices(judge.metric, final) if final else "It has none."
            raise InputError(f"{judge.name}: {name} has no metric {judge.metric}. {choices}")
    _check_comparable(
        judge, {n: record for n, record in finished.items() if not is_artifact(record)}
    )
    evaluations = (name for name, record in finished.items() if "scored" in record)
    scored = {name: Evaluation.read(candidates[name][0]) for name in evaluations}
    _check_measures(
        judge,
        {
            name: metric["measure"] if (metric := evaluation.metrics.get(judge.metric)) else None
            for name, evaluation in scored.items()
            if evaluation
        },
    )
    reported = {name: record["final"][judge.metric] for name, record in finished.items()}
    return {name: value for name, value in reported.items() if value is not None}


def check_candidates(resolver: Resolver, judge: Measuring, names: Sequence[str]) -> None:
    """Check that the candidates can be compared, before any of them is trained."""
    for candidate in filter(None, map(resolver.graph.nodes.get, names)):
        _check_metric(judge, candidate)
    final = {name: plan for name in names if (plan := resolver.plans.get(name))}
    # Compare the two groups separately: a waiting plan identifies another node's output by name,
    # and a final plan by content.
    early = {
        name: plan for name in names if name not in final and (plan := resolver.previews.get(name))
    }
    for plans in (final, early):
        _check_same_sets(judge, plans)
        runs = {name: plan for name, plan in plans.items() if plan.node.trains}
        described = {
            name: {"spec": p.node.to_dict(), "inputs": p.inputs} for name, p in runs.items()
        }
        _check_comparable(judge, described)


def _check_metric(judge: Measuring, candidate: Node) -> None:
    """Refuse a metric that a candidate will not have, as far as its settings tell."""
    expected = kind_of(candidate).expected_metrics(candidate)
    if expected is None or judge.metric in expected:
        return
    if any(name.endswith("/...") and judge.metric.startswith(name[:-3]) for name in expected):
        return
    choices = list_choices(judge.metric, expected)
    if candidate.trains and judge.metric.startswith(tuple(f"eval/{kind}/" for kind in SET_KINDS)):
        choices += " For an evaluation's metric, give it the evaluations."
    raise InputError(f"{judge.name}: {candidate.label} will have no {judge.metric}. {choices}")


def _check_same_sets(judge: Measuring, plans: Mapping[str, AnyPlan]) -> None:
    """Refuse evaluations whose sets differ, as far as can be told before they have scored."""
    _check_measures(
        judge,
        {
            name: [
                planned["measure"]
                for split, planned in plan.header["sets"].items()
                if judge.metric.startswith(f"eval/{split.replace('.', '/')}/")
            ]
            for name, plan in plans.items()
            if "sets" in plan.header
        },
    )


def _check_measures(judge: Measuring, measures: Mapping[str, object]) -> None:
    first = next(iter(measures), "")
    for name in measures:
        if measures[name] == measures[first]:
            continue
        raise InputError(
            f"{judge.name} cannot compare {first} with {name} by {judge.metric}: they differ in "
            "that set, or in the rows or tokens of it that were scored. Give them one set and one "
            "seq_len; for two tokenizers, take bits_per_byte or accuracy."
        )


def _check_comparable(judge: Measuring, runs: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuse runs that are not scored alike on the metric. Each has a `spec` and `inputs`."""
    run_facts = {name: facts(run) for name, run in runs.items()}
    first = next(iter(run_facts), "")
    for name in run_facts:
        if apart := unlike(run_facts[first], run_facts[name], judge.metric):
            raise InputError(
                f"{judge.name} cannot compare {first} with {name} by {judge.metric}: they differ "
                f"in {' and '.join(apart)}. Give it runs that are scored alike."
            )
