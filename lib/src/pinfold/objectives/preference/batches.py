"""Choosing which of a DPO run's pairs are kept, and which are used for validation."""

from collections.abc import Mapping

import numpy as np

from pinfold.data.batching.held_out import hold_out, read_split, require_apart
from pinfold.data.tokens.corpus import TokenCache
from pinfold.data.tokens.questions import Questions
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.preference.spec import Dpo
from pinfold.spec.errors import InputError


def prepare_pairs(
    run: Run, dpo: Dpo, digests: Mapping[str, str], cache: TokenCache
) -> dict[str, Questions]:
    train, validation = _training_and_held_out(run, dpo, digests, cache)
    if run.data.validation:
        validation = read_split(run, "validation", digests, "pair", cache)
    if validation is None:
        return {"train": train}
    if dpo.one_per_prompt:
        _, firsts = np.unique(validation.column("prompt"), return_index=True)
        validation = validation.only(np.sort(firsts), "repeated_prompt")
    require_apart(run, train, validation, "pair")
    if dpo.holdout and not run.data.allow_overlap:
        validation = _with_new_prompts(run, validation, train)
    if run.data.validation:
        _check_declared(run, "validation", validation)
    return {"train": train, "validation": validation}


def _with_new_prompts(run: Run, held_out: Questions, train: Questions) -> Questions:
    """Return the held-out pairs whose prompts are not trained on.

    Several pairs of one prompt share their replies, so memorizing would pass for accuracy.
    """
    is_new = ~np.isin(held_out.column("prompt"), train.column("prompt"))
    if not is_new.any():
        raise InputError(
            f"Every pair that dpo.holdout takes from {run.data.train.path} has a prompt that is "
            "also trained on. Give data.validation other prompts, or set data.allow_overlap=true."
        )
    return held_out if is_new.all() else held_out.only(is_new, "prompt_trained_on")


def training_pairs(run: Run, dpo: Dpo, digests: Mapping[str, str], cache: TokenCache) -> Questions:
    return _training_and_held_out(run, dpo, digests, cache)[0]


def _training_and_held_out(
    run: Run, dpo: Dpo, digests: Mapping[str, str], cache: TokenCache
) -> tuple[Questions, Questions | None]:
    pairs = read_split(run, "train", digests, "pair", cache)
    _check_declared(run, "train", pairs)
    return hold_out(run, pairs, dpo.holdout, "pair") if dpo.holdout else (pairs, None)


def _check_declared(run: Run, split: str, pairs: Questions) -> None:
    source = run.data.sources[split]
    if source.pairs not in (None, pairs.rows):
        raise InputError(
            f"data.{split} ({source.path}) gives {pairs.rows:,} pairs, not the {source.pairs:,} "
            f"that the experiment declares. Check the data, or data.{split}.pairs."
        )
