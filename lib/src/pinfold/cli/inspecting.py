"""`inspect`, which shows what the runs' models will see."""

import dataclasses

from pinfold.analysis.inspection import CLOSING, OPENING, inspect_splits, inspection_text
from pinfold.cli.command import Result
from pinfold.cli.selection import Selection
from pinfold.data.shards import cached
from pinfold.data.sources.inputs import with_local_inputs
from pinfold.nodes.train.plan.tokenizing import token_cache
from pinfold.objectives.base import objective_of
from pinfold.preflight.checks import missing_inputs
from pinfold.spec.errors import InputError
from pinfold.store.documents import Document

_USUAL_ROWS = 2


def inspect(selection: Selection) -> Result:
    site, runs = selection.site, []
    shown: dict[str, list[str]] = {}
    for plan in selection.plans("Run `prepare` first."):
        for problem in missing_inputs(plan.run):
            raise InputError(f"{plan.run.label} has no data to show. {problem}")
        if plan.preparation and not plan.preparation.is_ready(site):
            raise InputError(f"The data of {plan.run.label} is not tokenized. Run `prepare` first.")
        cache = token_cache(site)
        if plan.preparation:
            cached.share_through(site.store.shared_cache)
        else:
            cache = dataclasses.replace(cache, home=None)
        data = objective_of(plan.run, cache).prepare(plan.inputs)
        run = with_local_inputs(plan.run)
        splits = inspect_splits(run, data, selection.options["rows"] or _USUAL_ROWS)
        described: Document = selection.describe(plan) | {"splits": splits}
        runs.append(described)
        shown.setdefault(inspection_text(splits), []).append(plan.run.label)
    parts = [f"==> {', '.join(names)} <==\n{text}" for text, names in shown.items()]
    legend = (
        f"Tokens in {OPENING} {CLOSING} count in the loss. --json has each row whole, with its ids."
    )
    return Result("\n\n".join([*parts, legend]), {"runs": runs})
