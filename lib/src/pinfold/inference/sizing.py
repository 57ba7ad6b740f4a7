"""The memory that sampling needs on a device, and how many texts then fit at once.

A model on several devices has an equal run of its layers on each, and all else on the first.
"""

import math
from dataclasses import dataclass

from pinfold.spec.model import Transformer

PAGE = 32
"""The number of tokens in a page of the key-value cache."""
GATHERED_TOKENS = 2**16
"""How many tokens' keys attention may copy out of the cache at once, unless one text has more."""
_CPU_CACHE_BYTES = 2**31
_COPIES_OF_LOGITS = 6
"""How many float32 arrays of the logits' size exist while tokens are chosen."""
_RUNTIME_BYTES = 2**30
"""An allowance for an accelerator's kernels and their workspace. It is a guess."""


def device_of_layer(layer: int, layers: int, devices: int) -> int:
    return layer * devices // layers


@dataclass(frozen=True)
class Sizing:
    """The sizes on the fullest device, in bytes unless a name says otherwise."""

    shape: Transformer
    dtype: str
    platform: str
    devices: int = 1

    @property
    def rows(self) -> int:
        """The number of texts in a step. It is fixed, so that no text depends on its batch."""
        return 32 if self.platform == "cpu" else 128

    @property
    def reading_shape(self) -> tuple[int, int]:
        """The rows and the tokens in each, of a step that reads prompts."""
        return (16, 16) if self.platform == "cpu" else (16, 128)

    @property
    def weights(self) -> int:
        shape = self.shape
        tables = shape.embedding_parameters
        share = self._layers / shape.layers
        return round(self._value_bytes * (tables + share * (shape.parameters - tables)))

    def cache(self, length: int) -> int:
        """Return the size of the keys and values of one text. It may have two part-filled pages."""
        return self._layers * self._layer_cache(length + 2 * PAGE)

    def working(self, length: int) -> int:
        """Return the size of a step's temporary arrays, among texts of up to this length."""
        logits = 4 * _COPIES_OF_LOGITS * self.rows * self.shape.vocab_size
        activations = 4 * 4 * math.prod(self.reading_shape) * self.shape.mlp_width
        gathered_pages = self._layer_cache(min(self.rows * length, max(GATHERED_TOKENS, length)))
        return logits + activations + gathered_pages + _RUNTIME_BYTES * (self.platform != "cpu")

    def batch(self, length: int, free: float | None) -> int:
        """Return how many texts of this length fit into the memory that the weights leave free.

        A CPU's cache stays within 2 GiB unless a single text needs more, so `free` may be unknown.
        """
        room = math.inf if free is None else max(0, free - self.working(length))
        if self.platform == "cpu":
            room = min(room, max(_CPU_CACHE_BYTES, self.cache(length)))
        return int(min(self.rows, room / self.cache(length)))

    @property
    def _value_bytes(self) -> int:
        return 2 if self.dtype == "bfloat16" else 4

    @property
    def _layers(self) -> int:
        return math.ceil(self.shape.layers / self.devices)

    def _layer_cache(self, tokens: int) -> int:
        values = 2 * self.shape.effective_kv_heads * self.shape.effective_head_size
        return self._value_bytes * values * tokens
