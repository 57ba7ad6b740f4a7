"""LongRoPE, with each document's frequencies chosen by its own length.

Phi-3 and its kin switch to other frequencies once a text is longer than they were first trained
for. transformers decides that by the largest position in a batch, so one long document would
change the loss and the text of every short one beside it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch


class LongRope:
    """A wrapper for the rotary embeddings of a model with LongRoPE. Other models are unchanged."""

    def __init__(self, model: Any) -> None:
        self.short_length = _short_length(model.config.get_text_config())
        """The most tokens that take the short frequencies, or None if the model never switches."""
        self._is_long: Any = None
        for module in model.modules() if self.short_length else ():
            if type(module).__name__.endswith("RotaryEmbedding"):
                module.forward = functools.partial(self._rotations, module.forward)

    def in_long_documents(self, positions: Any, is_predicting: Any) -> Any:
        """Say for each token whether its document predicts anything from past the switch.

        `positions` counts from 0 in each document. A last token that is only a target is no
        input, and so does not make its document long.
        """
        if not self.short_length:
            return None
        documents = (positions == 0).flatten().cumsum(0).view_as(positions)
        return torch.isin(documents, documents[is_predicting & (positions >= self.short_length)])

    @contextlib.contextmanager
    def choosing(self, is_long: Any) -> Iterator[None]:
        """Give the long frequencies to these of the model's tokens, and the short to the rest."""
        self._is_long = is_long
        try:
            yield
        finally:
            self._is_long = None

    def _rotations(
        self, usual: Callable[..., Any], hidden: Any, position_ids: Any, *more: Any, **named: Any
    ) -> Any:
        if self._is_long is None or self.short_length is None:
            return usual(hidden, position_ids, *more, **named)
        short = usual(hidden, position_ids.clamp(max=self.short_length - 1), *more, **named)
        # One more position, past the switch, makes transformers take the long frequencies.
        past_the_switch = torch.nn.functional.pad(position_ids, (0, 1), value=self.short_length)
        long = usual(hidden, past_the_switch, *more, **named)
        is_long = self._is_long.to(hidden.device)[..., None]
        return tuple(torch.where(is_long, b[:, :-1], a) for a, b in zip(short, long, strict=True))


def _short_length(config: Any) -> int | None:
    settings = getattr(config, "rope_parameters", None) or {}
    for rope in (settings, *settings.values()):  # Each type of layer may have its own.
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
    return None
