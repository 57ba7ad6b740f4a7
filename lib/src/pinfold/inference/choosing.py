"""Choosing the next token of each text in a batch, on the device that holds the logits."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pinfold.inference.generation import Chosen, Generation
from pinfold.spec.errors import InputError, PinfoldError, brief

_LEAST_TEMPERATURE = 1e-30
"""A lower one would be 0 in float32. Either takes the likeliest token."""


class Arrays:
    """An array library, as far as choosing needs it. This one is NumPy, and engines subclass it."""

    xp: Any = np
    """The module with the library's functions, under the names that NumPy gives them."""

    def run(self, function: Callable[..., Any], *arrays: Any, **settings: Any) -> Any:
        """Call `function(self, *arrays, **settings)` on the device. Arrays may be on the host."""
        with np.errstate(all="ignore"):
            return function(self, *arrays, **settings)

    def to_host(self, array: Any) -> Any:
        return np.asarray(array)

    def argmax(self, array: Any) -> Any:
        return array.argmax(-1)

    def take(self, array: Any, index: Any) -> Any:
        """Return the entry of each row that `index` names."""
        return array[self.xp.arange(len(array)), index]

    def top(self, array: Any, count: int) -> tuple[Any, Any]:
        """Return each row's largest values in descending order, and their indices."""
        indices = np.argsort(-array, -1, stable=True)[:, :count]
        return np.take_along_axis(array, indices, -1), indices


NUMPY = Arrays()


def extend(drafts: Sequence[Generation], logits: Any, arrays: Arrays = NUMPY) -> None:
    """Append a token to each draft, from its row of float32 logits. Further rows are padding.

    The drafts have the same settings.
    """
    sampling, process = drafts[0].sampling, drafts[0].process
    adjusted = _processed(drafts, arrays.to_host(logits)) if process else logits
    if sampling.is_constrained:
        allowed = np.ones(logits.shape, bool)
        for row, draft in enumerate(drafts):
            if draft.constraint:
                allowed[row] = draft.constraint.allowed_after(draft.written)
        adjusted = arrays.run(_masked, adjusted, allowed)
    tokens = _draw(drafts, adjusted, arrays)
    columns = [tokens.tolist()]
    if sampling.keeps_log_probs:
        count = min(sampling.top_log_probs or 0, logits.shape[1])
        if drafts[0].tempers_log_probs and sampling.temperature != 1:
            logits = arrays.run(_tempered, logits, temperature=sampling.temperature)
        own, *top = map(arrays.to_host, arrays.run(_log_probs, logits, tokens, count=count))
        columns.append(own.tolist())
        if top:
            pairs = zip(*(array.tolist() for array in top), strict=True)
            columns.append([list(zip(ids, values, strict=True)) for values, ids in pairs])
    for draft, fields in zip(drafts, zip(*columns, strict=True), strict=False):
        draft.append(Chosen(*fields))


def _processed(drafts: Sequence[Generation], logits: Any) -> Any:
    """Return a copy of the logits, with each row as the experiment's `process` returns it."""
    processed = np.array(logits)
    for row, draft in zip(processed, drafts, strict=False):
        _require_finite(row.max())
        returned = draft.process(draft.tokens, row.copy()) if draft.process else row
        if np.shape(returned) != row.shape or np.asarray(returned).dtype.kind not in "fiu":
            raise InputError(
                f"process returned {brief(returned)}. It must return {len(row):,} logits, one for "
                "each token. To forbid a token, set its logit to -inf."
            )
        row[:] = returned
        if not np.isfinite(row.max()):
            raise InputError(
                f"After {len(draft.written):,} tokens, the largest logit that process returned is "
                f"{row.max()}. Leave at least one finite, and make none NaN or +inf."
            )
    return processed


def _draw(drafts: Sequence[Generation], logits: Any, arrays: Arrays) -> Any:
    """Return a token for each row.

    Top-p needs no sorting: a token outside the nucleus is rejected together with every less likely
    one, and its row draws again.
    """
    sampling, (rows, vocabulary) = drafts[0].sampling, logits.shape
    if not sampling.temperature:
        tokens, drawn_logits = map(arrays.to_host, arrays.run(_likeliest, logits))
        _require_finite(drawn_logits[: len(drafts)], drafts[0])
        return tokens.astype(np.int32)
    noise = np.zeros((rows, 2, math.isqrt(vocabulary - 1) + 1), np.float32)
    tokens, floors = np.zeros(rows, np.int32), np.full(rows, -np.inf, np.float32)
    waiting, attempts = np.arange(len(drafts)), itertools.count()
    temperature = max(sampling.temperature, _LEAST_TEMPERATURE)
    settings = {"temperature": temperature, "has_nucleus": sampling.top_p < 1}
    while len(waiting):
        attempt = next(attempts)
        noise[waiting] = [drafts[row].noise(attempt, noise.shape[1:]) for row in waiting.tolist()]
        results = arrays.run(_gumbel_max, logits, noise, floors, **settings)
        drawn, drawn_logits, mass_above = (arrays.to_host(array)[waiting] for array in results)
        _require_finite(drawn_logits + mass_above, drafts[0])
        tokens[waiting], floors[waiting] = drawn, drawn_logits
        waiting = waiting[mass_above.astype(float) >= sampling.top_p]
    return tokens


def _require_finite(values: Any, draft: Generation | None = None) -> None:
    if np.isfinite(values).all():
        return
    if draft and draft.process:  # The model's and the returned logits have been checked already.
        raise InputError("process forbids every token that the constraint allows. Leave it one.")
    raise PinfoldError("The model's logits are not finite. Its training may have diverged.")


def _masked(arrays: Arrays, logits: Any, allowed: Any) -> Any:
    return arrays.xp.where(allowed, logits, -math.inf)


def _tempered(arrays: Arrays, logits: Any, temperature: float) -> Any:
    return logits / temperature


def _likeliest(arrays: Arrays, logits: Any) -> tuple[Any, Any]:
    return arrays.argmax(logits), arrays.xp.amax(logits, -1)


def _gumbel_max(
    arrays: Arrays, logits: Any, noise: Any, floors: Any, temperature: float, has_nucleus: bool
) -> tuple[Any, Any, Any]:
    """Draw tokens above `floors`. Return them, their logits, and the mass of all likelier tokens.

    The largest of the logits plus Gumbel noise is a draw from their softmax, and rounding changes
    it only in a near tie. Drawing a block of the vocabulary first, and then a token within it,
    needs so little noise that the host can make it, the same for every engine.
    """
    xp, (rows, vocabulary), side = arrays.xp, logits.shape, noise.shape[-1]
    if spare := side * side - vocabulary:
        logits = xp.concatenate([logits, xp.full_like(logits[:, :spare], -math.inf)], -1)
    weights = xp.exp((logits - xp.amax(logits, -1)[:, None]) / temperature)
    kept = xp.where(logits <= floors[:, None], 0, weights) if has_nucleus else weights
    blocks = kept.reshape(rows, side, side)
    masses = blocks.sum(-1)
    block = (xp.log(masses) + noise[:, 0]).argmax(-1)
    tokens = block * side + (xp.log(arrays.take(blocks, block)) + noise[:, 1]).argmax(-1)
    drawn = arrays.take(logits, tokens)
    if not has_nucleus:  # The product is 0, or NaN if any logit is, which the caller reports.
        return tokens, drawn, 0 * masses.sum(-1)
    return tokens, drawn, xp.where(logits > drawn[:, None], weights, 0).sum(-1) / weights.sum(-1)


def _log_probs(arrays: Arrays, logits: Any, tokens: Any, count: int) -> tuple[Any, ...]:
    """Return the tokens' log-probabilities, then those and the ids of the `count` likeliest."""
    xp, largest = arrays.xp, arrays.xp.amax(logits, -1)
    log_total = xp.log(xp.exp(logits - largest[:, None]).sum(-1))
    own = arrays.take(logits, tokens) - largest - log_total
    if not count:
        return (own,)
    values, indices = arrays.top(logits, count)
    return own, values - largest[:, None] - log_total[:, None], indices
