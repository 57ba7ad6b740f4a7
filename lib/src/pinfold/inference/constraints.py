"""Holding a text to a regular expression or a JSON schema, with llguidance."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pinfold.spec.errors import InputError, brief
from pinfold.spec.sampling import Sampling

if TYPE_CHECKING:
    from pinfold.inference.model import Model

_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""One fixed layout, since a model that may write any white space can write it without end."""


class Constraint:
    """The tokens that one text may go on with. It allows a stop token only once it matches."""

    def __init__(self, matcher: Any, vocab_size: int) -> None:
        self._start, self._vocab_size, self._consumed = matcher, vocab_size, 0

    @functools.cached_property
    def _matcher(self) -> Any:
        return self._start.deep_copy()

    def allowed_after(self, written: Sequence[int]) -> Any:
        """Return for each token of the vocabulary whether it may follow these."""
        import numpy as np

        self._matcher.consume_tokens(list(written[self._consumed :]))
        self._consumed = len(written)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise InputError(
                f"The constraint failed after {len(written):,} tokens: "
                f"{_first_lines(self._matcher.get_error())}. Simplify it."
            )
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").astype(bool)


class Grammar:
    """A constraint that is compiled for a model's tokenizer."""

    def __init__(self, sampling: Sampling, model: "Model") -> None:
        llguidance, self._vocab_size = _llguidance(), model.vocab_size
        source, backend = grammar_of(sampling), model.tokenizer.backend
        try:
            tokenizer = llguidance.LLTokenizer(
                backend.to_str(),
                n_vocab=max(model.vocab_size, model.tokenizer.size),
                eos_token=sorted(model.stop_ids, key=lambda id_: id_ != model.tokenizer.eos_id),
            )
        except ValueError:
            raise InputError(
                f"A regex or a json_schema needs a tokenizer that covers every byte, and that of "
                f"{model.path} does not. Mask its tokens with a Sampler's process= instead."
            ) from None
        self._matcher = llguidance.LLMatcher(tokenizer, source, log_level=0)

    def start(self) -> Constraint:
        return Constraint(self._matcher, self._vocab_size)


def grammar_of(sampling: Sampling) -> str:
    """Return a constraint in llguidance's format, or raise if it is not valid."""
    matcher = _llguidance().LLMatcher
    name = "regex" if sampling.regex is not None else "json_schema"
    try:
        if sampling.regex is not None:
            source = matcher.grammar_from_regex(sampling.regex)
        else:
            source = matcher.grammar_from_json_schema(sampling.json_schema, defaults=_JSON_LAYOUT)
        fault = matcher.validate_grammar(source)
    except ValueError as error:
        fault = str(error)
    if fault:
        raise InputError(
            f"The {name} {brief(sampling.get(name))} cannot be used: {_first_lines(fault)}. "
            "Correct it. Look-arounds and back-references are not supported."
        )
    return str(source)


def _first_lines(message: str) -> str:
    return " ".join(message.partition("<state>")[0].split())[:300].rstrip(".")


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise InputError(
            "A regex or a json_schema needs llguidance. Add pinfold[constraints] to the "
            "dependencies, and run `uv run pinfold lock`."
        ) from None
    return llguidance
