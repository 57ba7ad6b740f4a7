"""A model of transformers on a paged key-value cache, and choosing tokens with torch."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from pinfold.engines.torch.decoder import Decoder
from pinfold.inference.choosing import Arrays
from pinfold.inference.paging import Places, Step
from pinfold.inference.sizing import GATHERED_TOKENS, PAGE, Sizing


class TorchArrays(Arrays):
    xp = torch

    def __init__(self, device: Any) -> None:
        self._device = device

    def run(self, function: Callable[..., Any], *arrays: Any, **settings: Any) -> Any:
        placed = (torch.as_tensor(array, device=self._device) for array in arrays)
        return function(self, *placed, **settings)

    def to_host(self, array: Any) -> Any:
        return array.cpu().numpy()

    def take(self, array: Any, index: Any) -> Any:
        return array[torch.arange(len(array), device=array.device), index]

    def top(self, array: Any, count: int) -> tuple[Any, Any]:
        values, indices = array.topk(count)
        return values, indices


class PagedTorch:
    """A decoder that takes packed rows, with a cache for each of its calls of attention."""

    def __init__(self, decoder: Decoder, sizing: Sizing, device: Any) -> None:
        self.arrays: Arrays = TorchArrays(device)
        self.sizing, self._decoder = sizing, decoder
        self.free: int | None = None
        """The bytes that the fullest accelerator has left for the cache. None on a CPU."""
        self._caches: list[tuple[Any, Any]] = []
        self._places = Places((), (), ())

    def free_bytes(self) -> int | None:
        return self.free

    def release(self) -> None:
        """Free the cache."""
        self._caches.clear()

    def start(self, places: Places) -> None:
        if len(places.ends) != len(self._places.ends):
            self._caches.clear()
        self._places = places

    def read(self, step: Step) -> None:
        self._logits(step, kept=1)

    def predict(self, step: Step) -> Any:
        return self._logits(step, kept=step.tokens.size).float()

    def _logits(self, step: Step, kept: int) -> Any:
        tokens, positions = (torch.from_numpy(field).long().flatten() for field in step[:2])
        options = {"logits_to_keep": kept} if self._decoder.keeps_some_logits else {}
        layout = _Pass(step, self._places, self._caches)
        return self._decoder.in_layout(layout, tokens, positions, **options).logits[0]


class _Pass:
    """The attention of one step, for each layer in turn."""

    def __init__(self, step: Step, places: Places, caches: list[tuple[Any, Any]]) -> None:
        self._step, self._places, self._caches = step, places, caches
        lengths = (step.pages > 0).sum(1)
        self._pages = step.pages[: max(1, np.count_nonzero(lengths)), : max(1, lengths.max())]
        """The pages of the rows that are not padding. Those rows come first."""
        self._layer = 0
        self._masks: dict[Any, Any] = {}
        self._indices = functools.cache(
            lambda device: [
                torch.tensor(array, dtype=torch.int64, device=device)
                for array in (step.places.ravel(), self._pages)
            ]
        )

    def attend(
        self, query: Any, key: Any, value: Any, scale: float | None, window: int | None, _: float
    ) -> Any:
        """Cache and attend. The inputs and the result are 1 x heads x tokens x size."""
        (rows, width), heads = self._step.tokens.shape, key.shape[1]
        group, (places, pages) = query.shape[1] // heads, self._indices(query.device)
        if self._layer == len(self._caches):
            size = (heads, len(self._places.ends) * PAGE)
            keys, values = (new.new_zeros(*size, new.shape[-1]) for new in (key, value))
            self._caches.append((keys, values))
        caches = self._caches[self._layer]
        for cache, new in zip(caches, (key, value), strict=True):
            cache.index_copy_(1, places, new[0])
        self._layer += 1
        # The heads that share a key become further queries, so that no key is repeated.
        queries = query.reshape(heads, group, rows, width, -1).transpose(1, 2).flatten(2, 3)
        mask = self._mask(window, group, query)
        at_once = max(1, GATHERED_TOKENS // (pages.shape[1] * PAGE))
        chunks = (
            queries[:, : len(pages)].split(at_once, 1),
            pages.split(at_once),
            mask.split(at_once, 1),
        )
        mixed = [
            scaled_dot_product_attention(
                own, *(_gathered(cache, seen) for cache in caches), added, scale=scale
            )
            for own, seen, added in zip(*chunks, strict=True)
        ]
        padding = value.new_zeros(heads, rows - len(pages), group * width, value.shape[-1])
        whole = torch.cat([*mixed, padding], 1)
        return whole.unflatten(2, (group, width)).transpose(1, 2).reshape(*query.shape[:3], -1)

    def _mask(self, window: int | None, group: int, like: Any) -> Any:
        """Return what is added to the scores. It is finite, since padding may see nothing."""
        if (key := (window, group, like.device, like.dtype)) not in self._masks:
            rows = len(self._pages)
            step = Step(*(field[:rows] for field in self._step))
            positions, orders, ends = (a[self._pages].reshape(rows, 1, -1) for a in self._places)
            is_seen = (orders <= step.orders[..., None]) & (step.orders[..., None] < ends)
            if window:
                is_seen &= step.positions[..., None] - positions < window
            added = torch.from_numpy(np.where(is_seen, np.float32(0), np.float32(-1e30)))
            self._masks[key] = added.to(like.device, like.dtype).repeat(1, group, 1)[None]
        return self._masks[key]


def _gathered(cache: Any, pages: Any) -> Any:
    """Return the keys or the values in each row's pages, as heads x rows x tokens x size."""
    heads, places, size = cache.shape
    # With heads and pages as one axis, whole pages are copied.
    starts = torch.arange(heads, device=pages.device)[:, None] * (places // PAGE)
    gathered = cache.view(-1, PAGE * size).index_select(0, (starts + pages.flatten()).flatten())
    return gathered.view(heads, len(pages), -1, size)
