"""Who tokenizes a run's data, and where its tokens are kept."""

import re
from collections.abc import Mapping

from pinfold.backends.profiles import shared_cache_of
from pinfold.data.shards.pool import Advance
from pinfold.data.sources.files import size_of
from pinfold.data.tokens.corpus import TokenCache, reporter
from pinfold.graph.planning.plans import TokensPlan
from pinfold.graph.site import Site
from pinfold.nodes.function.spec import Artifact
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives import objective_of
from pinfold.project.ids.identity import deciding_settings, node_id
from pinfold.spec.components import WORK
from pinfold.spec.errors import PinfoldError
from pinfold.spec.paths import has_revision, why_missing
from pinfold.spec.sources import Source
from pinfold.store.outputs import is_built

TOKENS_NAME = re.compile("tokens-[0-9a-f]{6}")
LAUNCHERS_MOST_BYTES = 2**24
"""It tokenizes a source of this size itself, in less time than a job would take to start."""


def token_cache(site: Site) -> TokenCache:
    report = reporter()

    def watch(advance: Advance) -> None:
        if site.is_interrupted():
            raise PinfoldError("Its tokenizing was interrupted. Launch again to go on from there.")
        report(advance)
        site.meanwhile()

    workers = site.cluster.map_workers if site.cluster.is_this_machine else None
    return TokenCache(shared_cache_of(site.cluster, site.store), workers, watch)


def plan_tokenizing(
    site: Site, run: Run, inputs: Mapping[str, str], provisional: bool
) -> TokensPlan | None:
    """None if the launcher does it: on this machine, or where all of the data is small."""
    sources, sharded = run.data.sources, objective_of(run).sharded_splits
    paths = {split: source.path for split, source in sources.items()}
    if not site.cluster.has_queue or any(map(why_missing, [*paths.values(), run.data.tokenizer])):
        return None
    far = [split for split, source in sources.items() if _is_far(site, source, split in sharded)]
    if not far:
        return None
    imports, settings = site.imports.of_tokenizing(run), _settings(run)
    own = {name: inputs[name] for name in (*sources, "tokenizer")} | imports.inputs
    named = {re.sub(r"\W", "_", split): path for split, path in paths.items()}
    node = Artifact(name="tokens", function=WORK["tokenize"], inputs=named, options=settings)
    identity = node_id(node.to_dict(), own)
    node, folder = node.replace(name=f"tokens-{identity[:6]}"), site.store.artifacts.run(identity)
    return TokensPlan(node, identity, own, folder, provisional, imports, run=run, large=far)


def is_ready(site: Site, plan: TokensPlan) -> bool:
    """The record is not enough: `gc` may have taken the tokens, or damage."""
    if plan.provisional or not is_built(plan.folder, plan.folder.status().record):
        return False
    objective = objective_of(plan.run, token_cache(site))
    return objective.tokenized_splits(plan.inputs) == objective.sharded_splits


def packed_rows(plan: TokensPlan) -> int | None:
    """Of the training data, if it has ever been made."""
    rows = None if plan.provisional else plan.folder.status().metrics.get("train/rows")
    return int(rows) if rows else None


def _is_far(site: Site, source: Source, is_sharded: bool) -> bool:
    if source.raw or source.is_large or not is_sharded:
        return source.is_large and not source.raw
    if source.path not in site.sizes and not has_revision(source.path):
        site.sizes[source.path] = size_of(source)
    return has_revision(source.path) or site.sizes[source.path] > LAUNCHERS_MOST_BYTES


def _settings(run: Run) -> dict[str, object]:
    """Those that decide the rows, or whether they are refused. A sweep seldom varies any."""
    spec = deciding_settings(run.to_dict())
    data = {
        name: value for name, value in spec["data"].items() if name not in ("seed", "transform")
    }
    declared = {split: [one.tokens, one.pairs] for split, one in run.data.sources.items()}
    pairs = {name: run.get(f"dpo.{name}") for name in ("holdout", "long_pairs", "one_per_prompt")}
    pairs |= {"sft": run.sft.replace(lora=None).to_dict()} if run.sft else {}
    sizes = {"seq_len": run.train.seq_len, "vocab_size": run.model.vocab_size}
    return {"objective": run.objective_name, "data": data, "declared": declared, **pairs, **sizes}
