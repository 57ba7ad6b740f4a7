"""Computing once the tokens that several documents open with, such as a system prompt."""

import itertools
from typing import Any

import numpy as np
import torch

from pinfold.data.batching.trees import common_length
from pinfold.engines.torch.attention import PackedRows

_LEAST_SAVING = 0.02
"""The fraction of a batch's tokens that must be repeats for sharing them to be worth its cost."""


class SharedRows:
    """A packed row in which shared prefixes are computed once.

    Only attention needs each document whole. All other layers take just the `kept` tokens.
    """

    def __init__(self, tokens: Any, positions: Any, shares: bool, device: Any = "cpu") -> None:
        """Find the shared prefixes in tensors on the host, where `kept` and `places` stay too."""
        self._rows = PackedRows((positions == 0).cumsum(0)[None], device)
        origins = _origins(tokens.numpy(), positions.numpy()) if shares else None
        self.kept = self.places = torch.arange(len(tokens))
        """`places` says where among the kept ones each token is."""
        if origins is not None:
            unique = np.unique(origins, return_inverse=True)
            if len(unique[0]) <= (1 - _LEAST_SAVING) * len(tokens):
                self.kept, self.places = map(torch.tensor, unique)
        self._kept, self._places = (
            index.to(device, non_blocking=True) for index in (self.kept, self.places)
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(self, query: Any, key: Any, value: Any, *options: Any) -> Any:
        if self.kept is self.places:
            return self._rows.attend(query, key, value, *options)
        whole = (_select(tensor, self._places) for tensor in (query, key, value))
        return _select(self._rows.attend(*whole, *options), self._kept)


def _select(heads: Any, index: Any) -> Any:
    """Select tokens by index, with the token axis first so that whole rows are copied."""
    return heads[0].transpose(0, 1).index_select(0, index).transpose(0, 1)[None]


def _origins(tokens: Any, positions: Any) -> Any:
    """Return, for each token, the index of the one that stands for all with the same prefix."""
    origins, starts = np.arange(len(tokens)), np.flatnonzero(positions == 0)[1:]
    documents = zip(np.split(tokens, starts), np.split(origins, starts), strict=True)
    in_order = sorted(documents, key=lambda pair: pair[0].tobytes())
    for (before, origins_before), (document, document_origins) in itertools.pairwise(in_order):
        count = common_length(before, document)
        document_origins[:count] = origins_before[:count]
    return origins
