"""Causal attention within the documents of packed rows, by torch's fused kernels."""

import functools
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

_QUERIES_PER_BLOCK = 512
_FLASH_HEAD_SIZES = range(8, 257, 8)


def avoid_cudnn_attention() -> None:
    """Leave attention to FlashAttention, where torch would prefer cuDNN on an H100 or a B200.

    `varlen_attn` takes cuDNN even when deterministic algorithms are asked for. cuDNN also builds
    and keeps a plan for each new arrangement of documents, which is nearly every microbatch.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def suits_flash(dtype: Any, key_size: int, value_size: int, dropout: float) -> bool:
    """Return whether a GPU's fused kernel for packed documents takes such heads."""
    has_usual_heads = key_size == value_size and key_size in _FLASH_HEAD_SIZES
    return dtype != torch.float32 and has_usual_heads and not dropout


class PackedRows:
    """The layout of a batch's documents, made once from its `segments` and used by every layer."""

    def __init__(self, segments: Any, device: Any = None) -> None:
        """Find the documents. With `device`, `segments` may be on the host, to avoid a wait."""
        starts = torch.ones_like(segments, dtype=torch.bool)
        starts[:, 1:] = segments[:, 1:] != segments[:, :-1]
        self._starts = starts
        edges = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0]
        self._edges = edges.to(torch.int32).to(device or edges.device, non_blocking=True)
        self._lengths: list[int] = edges.diff().tolist()

    @functools.cached_property
    def positions(self) -> Any:
        """Each token's place in its document."""
        index = torch.arange(self._starts.shape[1], device=self._starts.device)
        return index - (index * self._starts).cummax(1).values

    # If this were traced, every arrangement of documents would need a program of its own.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(
        self,
        query: Any,
        key: Any,
        value: Any,
        scale: float | None = None,
        window: int | None = None,
        dropout: float = 0.0,
    ) -> Any:
        """Attend causally within each document.

        The inputs and the result are rows x heads x tokens x size. Keys may have fewer heads.
        """
        device, (rows, _, length, _) = query.device.type, query.shape
        dtype = (
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
        )
        flat = [tensor.to(dtype).transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
        if device == "cuda" and suits_flash(dtype, key.shape[-1], value.shape[-1], dropout):
            mixed = self._all_at_once(*flat, scale=scale, window=window)
        else:
            documents = zip(*(tensor.split(self._lengths) for tensor in flat), strict=True)
            mixed = torch.cat([_within(q, k, v, scale, window, dropout) for q, k, v in documents])
        return mixed.unflatten(0, (rows, length)).transpose(1, 2)

    def _all_at_once(self, *flat: Any, scale: float | None, window: int | None) -> Any:
        from torch.nn.attention.varlen import varlen_attn

        longest, behind = max(self._lengths), window - 1 if window else -1
        sizes = (self._edges, self._edges, longest, longest)
        return varlen_attn(*flat, *sizes, scale=scale, window_size=(behind, 0), enable_gqa=True)


def _within(
    query: Any, key: Any, value: Any, scale: float | None, window: int | None, dropout: float
) -> Any:
    """Attend within one document, whose tensors are tokens x heads x size."""
    length = len(query)
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    if query.is_cuda:  # The CUDA kernel for float32 has no grouped-query attention.
        groups = query.shape[1] // key.shape[1]
        key, value = (tensor.repeat_interleave(groups, 1) for tensor in (key, value))
    attend = functools.partial(
        scaled_dot_product_attention, dropout_p=dropout, scale=scale, enable_gqa=True
    )
    if not window or length <= window:
        return attend(query, key, value, is_causal=True)[0].transpose(0, 1)
    # Here no kernel knows of windows, so each block of queries gets the band that it can see.
    index, blocks = torch.arange(length, device=query.device), []
    for start in range(0, length, _QUERIES_PER_BLOCK):
        block = slice(start, start + _QUERIES_PER_BLOCK)
        seen = slice(max(0, start - window + 1), block.stop)
        behind = index[block, None] - index[seen]
        band = (behind >= 0) & (behind < window)
        blocks.append(attend(query[:, :, block], key[:, :, seen], value[:, :, seen], band))
    return torch.cat(blocks, 2)[0].transpose(0, 1)
