"""Who tokenizes a run's data, and where its tokens are kept."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from pinfold.backends.profiles import shared_cache_of
from pinfold.data.shards.pool import Advance
from pinfold.data.shards.shelf import ListedSource, still_to_do
from pinfold.data.sources.files import size_of
from pinfold.data.sources.parts import checked_parts
from pinfold.data.tokens.corpus import TokenCache, reporter
from pinfold.graph.context import LaunchContext
from pinfold.graph.kind import cluster_for
from pinfold.graph.options import LaunchOptions
from pinfold.graph.planning.plans import AnyPlan, Preparation, Problems
from pinfold.graph.scheduling.jobs import job_fields
from pinfold.nodes.function.plan import FunctionKind
from pinfold.nodes.map.plan import with_shards
from pinfold.nodes.train.plan.plans import large_sources_of
from pinfold.nodes.train.plan.refusals import check_model
from pinfold.nodes.train.spec.run import Run
from pinfold.nodes.train.spec.tokenizing import TokenizedData, TokenizingJob
from pinfold.objectives.base import objective_of
from pinfold.preflight.checks import storage_problems
from pinfold.project.ids.identity import deciding_settings, node_id
from pinfold.project.ids.imports import Code
from pinfold.spec.errors import PinfoldError
from pinfold.spec.job import Job
from pinfold.spec.paths import has_revision, why_missing
from pinfold.spec.sources import Source
from pinfold.store.outputs import is_built

TOKENS_NAME = re.compile("tokens-[0-9a-f]{6}")
LAUNCHERS_MOST_BYTES = 2**24
"""The size of the largest source that the launcher tokenizes itself, faster than a job starts."""


@dataclass(frozen=True, kw_only=True)
class TokensPlan(Preparation):
    """The job on CPU nodes that makes a run's data ready."""

    run: Run
    large_splits: list[str]
    """The splits that are too large for the launcher to tokenize."""

    @property
    def shared_work(self) -> list[str]:
        return [self.inputs[split] for split in self.large_splits]

    def is_ready(self, context: LaunchContext) -> bool:
        # The record is not enough: the tokens may be damaged, or `gc` may have removed them.
        if self.provisional or not is_built(self.folder, self.folder.status().record):
            return False
        objective = objective_of(self.run, token_cache(context))
        return objective.tokenized_splits(self.inputs) == objective.sharded_splits

    def check(self) -> None:
        check_model(self.run)

    def problems(self, context: LaunchContext) -> Problems:
        cluster = cluster_for(context, self.node)
        return Problems([], list(storage_problems(self.run, cluster, context.store)))

    def packed_rows(self) -> int | None:
        """Return the number of training rows, if the data has ever been tokenized."""
        rows = None if self.provisional else self.folder.status().metrics.get("train/rows")
        return int(rows) if rows else None


class TokenizingKind(FunctionKind[TokenizedData]):
    def make_job(
        self,
        context: LaunchContext,
        plan: AnyPlan,
        options: LaunchOptions | None = None,
        dry: bool = False,
    ) -> Job:
        tokens = cast(TokensPlan, plan)
        fields = job_fields(context, plan, dry, inputs_of=tokens.run)
        list_shards = functools.partial(_list_shards, context, tokens)
        return TokenizingJob(run=tokens.run, **with_shards(context, plan, fields, list_shards, dry))


def token_cache(context: LaunchContext) -> TokenCache:
    report = reporter()

    def watch(advance: Advance) -> None:
        if context.is_interrupted():
            raise PinfoldError("Its tokenizing was interrupted. Launch again to go on from there.")
        report(advance)
        context.meanwhile()

    workers = context.cluster.map_workers if context.cluster.is_this_machine else None
    return TokenCache(shared_cache_of(context.cluster, context.store), workers, watch)


def plan_tokenizing(
    context: LaunchContext, run: Run, inputs: Mapping[str, str], provisional: bool
) -> TokensPlan | None:
    """Plan the job that tokenizes a run's data, or return None if the launcher does that itself.

    The launcher does so on this machine, or where all of the data is small.
    """
    sources, sharded = run.data.sources, objective_of(run).sharded_splits
    paths = {split: source.path for split, source in sources.items()}
    if not context.cluster.has_queue or any(
        map(why_missing, [*paths.values(), run.data.tokenizer])
    ):
        return None
    large_splits = [
        split for split, source in sources.items() if _is_far(context, source, split in sharded)
    ]
    if not large_splits:
        return None
    work = TokenizedData.work
    imports = context.imports.find(Code((work, run.objective_component), work, True))
    digests = {name: inputs[name] for name in (*sources, "tokenizer")} | imports.inputs
    named = {re.sub(r"\W", "_", split): path for split, path in paths.items()}
    node = TokenizedData(name="tokens", function=work, inputs=named, options=_settings(run))
    tokens_id = node_id(node, digests)
    return TokensPlan(
        node=node.replace(name=f"tokens-{tokens_id[:6]}"),
        id=tokens_id,
        folder=context.store.artifacts.run(tokens_id),
        inputs=digests,
        provisional=provisional,
        imports=imports,
        large_sources=large_sources_of(run, digests),
        run=run,
        large_splits=large_splits,
    )


def _is_far(context: LaunchContext, source: Source, is_sharded: bool) -> bool:
    if source.raw or source.is_large or not is_sharded:
        return source.is_large and not source.raw
    if source.path not in context.sizes and not has_revision(source.path):
        context.sizes[source.path] = size_of(source)
    return has_revision(source.path) or context.sizes[source.path] > LAUNCHERS_MOST_BYTES


def _settings(run: Run) -> dict[str, object]:
    """Return the settings that decide a run's rows, or their refusal. A sweep seldom varies any."""
    spec = deciding_settings(run)
    data = {
        name: value for name, value in spec["data"].items() if name not in ("seed", "transform")
    }
    declared = {split: [source.tokens, source.pairs] for split, source in run.data.sources.items()}
    objective = {"objective": run.objective_component, **run.objective_settings.row_settings}
    sizes = {"seq_len": run.train.seq_len, "vocab_size": run.model.vocab_size}
    return {"data": data, "declared": declared, **objective, **sizes}


def _list_shards(context: LaunchContext, plan: TokensPlan, workers: int) -> dict[str, ListedSource]:
    objective = objective_of(plan.run, TokenCache(context.store.shared_cache))
    listed: dict[str, ListedSource] = {}
    for split in objective.sharded_splits:
        source, recipe = plan.run.data.sources[split], objective.recipe_for(split)
        parts = checked_parts(source, plan.inputs[split], part_bytes=recipe.part_bytes)
        most = source.max_tokens if split in objective.text_splits else None
        todo = still_to_do(parts, recipe.shelf.find(parts), workers, recipe.least_bytes, most)
        listed[split] = {"parts": [part.to_list() for part in parts], "todo": todo.to_dict()}
    return listed
