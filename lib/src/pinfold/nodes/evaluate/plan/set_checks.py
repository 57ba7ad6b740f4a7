"""Checking an evaluation's sets and a `Sample`'s prompts, before their job starts."""

import collections

from pinfold.data.sets.prompts import Prompt
from pinfold.data.sources.files import size_of
from pinfold.inference.constraints import Grammar, grammar_of
from pinfold.inference.model import Model, checkpoint_at
from pinfold.nodes.evaluate.plan.set_keys import is_of
from pinfold.nodes.evaluate.rows import Posed, prompts_in, read_set
from pinfold.nodes.evaluate.spec import Evaluate, ModelNode
from pinfold.nodes.map.spec import Sample
from pinfold.spec.paths import has_revision, is_url, why_missing
from pinfold.spec.sources import Source

_MOST_CHECKED_BYTES = 2**24
"""The size of the largest source that is checked here. A worker checks larger ones as it reads."""


def check_prompts(node: Sample, may_download: bool) -> None:
    """Check the prompts of a `Sample`, with its model's tokenizer if that is at hand."""
    model = _checked_model(node, may_download)
    for _, prompt in prompts_in(node.source) if _is_small(node.source) else ():
        _check_prompt(prompt, node.chat, model)


def check_sets(node: Evaluate, may_download: bool) -> None:
    """Check the rows of an evaluation's sets, with its model's tokenizer if that is at hand."""
    model = _checked_model(node, may_download)
    for split, settings in node.sets.items():
        sources = [source for name, source in node.sources.items() if is_of(split, name)]
        if model and split.startswith("pairs."):
            model.require_template()
        if split.startswith("benchmarks.") or not all(map(_is_small, sources)):
            continue
        rows = read_set(node, split)
        if split.startswith(("answers.", "samples.")):
            for row in rows:
                _check_prompt(row.prompt if isinstance(row, Posed) else row, settings.chat, model)
        collections.deque(rows, maxlen=0)


def _checked_model(node: ModelNode, may_download: bool) -> Model | None:
    """Check a node's constraints and its model, and return the model if it is at hand."""
    constrained = [sampling for sampling in node.samplings if sampling.is_constrained]
    for sampling in constrained:
        grammar_of(sampling)
    is_remote = has_revision(node.model)
    if why_missing(node.model) or checkpoint_at(node.model) or (is_remote and not may_download):
        return None
    model = Model(node.model, node.seq_len, node.chat_template)
    model.tokenizer, model.seq_len  # noqa: B018  (each raises what is wrong)
    for sampling in constrained:
        Grammar(sampling, model)
    if not is_remote:
        model.weights.check_tensors()
    return model


def _check_prompt(prompt: Prompt, as_chat: bool, model: Model | None) -> None:
    if model:
        model.encode_prompt(prompt, as_chat)


def _is_small(source: Source) -> bool:
    return not is_url(source.path) and size_of(source) <= _MOST_CHECKED_BYTES
