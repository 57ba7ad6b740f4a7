"""The verb `inspect`, which shows what the runs' models will see."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from pinfold.analysis.inspection import CLOSING, OPENING, inspect_splits, inspection_text
from pinfold.analysis.summary import with_fields
from pinfold.data.batching.prepare import Prepared
from pinfold.data.shards.cached import share_through
from pinfold.data.sources.inputs import with_local_inputs
from pinfold.graph.context import LaunchContext
from pinfold.models.trials import locked_tools
from pinfold.nodes.train.plan.plans import RunPlan
from pinfold.nodes.train.plan.tokenizing import token_cache
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.base import objective_of
from pinfold.preflight.checks import missing_inputs
from pinfold.spec.errors import InputError
from pinfold.workspace.experiment import Experiment
from pinfold.workspace.results import Results
from pinfold.workspace.selection import Wanted


def inspect(workspace: Experiment, nodes: Wanted, *, rows: int = 2) -> Results:
    """Show the first rows of each split with their scored tokens marked, and what was dropped."""
    runs = []
    shown: dict[str, list[str]] = {}
    with workspace.picking(nodes, "inspect") as picked:
        for plan in picked.plans("Run `prepare` first."):
            data = _data_of(picked.context, plan)
            with _with_locked_tools(plan.run):
                splits = inspect_splits(with_local_inputs(plan.run), data, rows)
            runs.append(with_fields(picked.describe(plan), {"splits": splits}))
            shown.setdefault(inspection_text(splits), []).append(plan.run.label)
    parts = [f"==> {', '.join(names)} <==\n{text}" for text, names in shown.items()]
    legend = (
        f"Tokens in {OPENING} {CLOSING} count in the loss. --json has each row whole, with its ids."
    )
    return Results(nodes=runs, text="\n\n".join([*parts, legend]))


@contextlib.contextmanager
def _with_locked_tools(run: Run) -> Iterator[None]:
    """Put a run's locked tools first on the PATH, since its transform is called in this process."""
    folders = [f"{tool['prefix']}/bin" for tool in locked_tools(run).values()]
    before = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join([*folders, before])
    try:
        yield
    finally:
        os.environ["PATH"] = before


def _data_of(context: LaunchContext, plan: RunPlan) -> Prepared:
    if problem := next(iter(missing_inputs(plan.run)), None):
        raise InputError(f"{plan.run.label} has no data to show. {problem}")
    cache = token_cache(context)
    if not plan.preparation:
        cache = dataclasses.replace(cache, home=None)
    elif plan.preparation.is_ready(context):
        share_through(context.store.shared_cache)
    else:
        raise InputError(f"The data of {plan.run.label} is not tokenized. Run `prepare` first.")
    return objective_of(plan.run, cache).prepare(plan.inputs)
