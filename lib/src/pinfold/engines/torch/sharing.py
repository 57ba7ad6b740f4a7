"""Computing once the tokens that several documents open with, such as a system prompt."""

import itertools
from typing import Any

import numpy as np
import torch

from pinfold.data.batching.trees import common_length
from pinfold.engines.torch.attention import PackedRows

_LEAST_SAVING = 0.02


class SharedRows:
    """Only attention needs each document whole. All else takes the `kept` tokens alone."""

    def __init__(self, tokens: Any, positions: Any, shares: bool, device: Any = "cpu") -> None:
        """From the host's tensors, where `kept` and `places` stay."""
        self._rows = PackedRows((positions == 0).cumsum(0)[None], device)
        origins = _origins(tokens.numpy(), positions.numpy()) if shares else None
        self.kept = self.places = torch.arange(len(tokens))
        """`places` says where among the kept ones each token is."""
        if origins is not None:
            found = np.unique(origins, return_inverse=True)
            if len(found[0]) <= (1 - _LEAST_SAVING) * len(tokens):
                self.kept, self.places = map(torch.tensor, found)
        self._kept, self._places = (
            one.to(device, non_blocking=True) for one in (self.kept, self.places)
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(self, query: Any, key: Any, value: Any, *options: Any) -> Any:
        if self.kept is self.places:
            return self._rows.attend(query, key, value, *options)
        whole = (_select(one, self._places) for one in (query, key, value))
        return _select(self._rows.attend(*whole, *options), self._kept)


def _select(heads: Any, index: Any) -> Any:
    """With the tokens first, whole rows are copied."""
    return heads[0].transpose(0, 1).index_select(0, index).transpose(0, 1)[None]


def _origins(tokens: Any, positions: Any) -> Any:
    """For each token, the one that stands for all with the same tokens before them."""
    origins, starts = np.arange(len(tokens)), np.flatnonzero(positions == 0)[1:]
    documents = zip(np.split(tokens, starts), np.split(origins, starts), strict=True)
    in_order = sorted(documents, key=lambda one: one[0].tobytes())
    for (before, theirs), (document, ours) in itertools.pairwise(in_order):
        count = common_length(before, document)
        ours[:count] = theirs[:count]
    return origins
