"""Scoring and sampling with transformers, for any causal family."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from pinfold.data.batching.rows import PADDING_SEGMENT
from pinfold.data.batching.trees import in_forests
from pinfold.data.tokens.questions import Option
from pinfold.engines import processor
from pinfold.engines.torch.attention import avoid_cudnn_attention
from pinfold.engines.torch.batches import one_a_row
from pinfold.engines.torch.cpu_products import speed_up_linear_layers
from pinfold.engines.torch.decoder import Decoder
from pinfold.engines.torch.loading import load_model
from pinfold.engines.torch.packing import TOLERANCES, why_not_packed
from pinfold.engines.torch.paged import PagedTorch
from pinfold.inference.choosing import extend
from pinfold.inference.generation import Generation
from pinfold.inference.model import Model
from pinfold.inference.paging import Places, in_steps, write_paged
from pinfold.inference.runtime import OptionScore
from pinfold.inference.sizing import PAGE, Sizing
from pinfold.machine import usable_cores
from pinfold.preflight.devices import GPU_MEMORY_SHARE

_FOREST_TOKENS, _PASS_TOKENS = 1024, 16_384
"""The token limits of a scoring pass: with shared tokens counted once, and with all counted."""


class TorchRuntime:
    def __init__(self, model: Model) -> None:
        gpus = range(min(torch.cuda.device_count(), model.shape.layers))
        devices = [torch.device("cuda", number) for number in gpus] or [torch.device("cpu")]
        self._device = devices[0]
        if not gpus:
            processor.keep_freed_memory()
            # Setting the number also makes MKL start threads within attention's own threads.
            if torch.get_num_threads() != usable_cores():
                torch.set_num_threads(usable_cores())
        avoid_cudnn_attention()
        self._inner = load_model(model, devices)
        # The model's own generation config could add penalties, or force tokens.
        self._inner.generation_config = GenerationConfig()
        self._usual_attention = self._inner.config._attn_implementation
        self._decoder = Decoder(self._inner, self._device).eval()
        if not why_not_packed(self._decoder, model.seq_len):
            self._decoder.use_packed_attention()
        self._is_packed = self._decoder.is_packed
        self._own_attention = self._inner.config._attn_implementation
        sizing = Sizing(model.shape, model.dtype, "gpu" if gpus else "cpu", len(devices))
        if not gpus:
            speed_up_linear_layers(self._inner, sizing.rows, frees_weights=model.shape.is_native)
        free = min((_free_bytes(number) for number in gpus), default=None)
        self._paged = PagedTorch(self._decoder, sizing, self._device, free)
        self._takes_pages = self._is_packed and self._pages_give_usual_logits(model)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def score(self, options: Sequence[Option]) -> list[OptionScore]:
        self._inner.set_attn_implementation(self._own_attention)
        scores = {}
        for numbers in self._passes(options):
            batch = one_a_row([options[number] for number in numbers])
            # A last token is only a target. It may lie past the model's last position.
            lasts = [len(options[number].tokens) - 1 for number in numbers]
            batch["segments"][range(len(numbers)), lasts] = PADDING_SEGMENT
            logits, targets, _ = self._decoder.predict(batch)
            chosen = logits.gather(1, targets[:, None])[:, 0]
            per_token = torch.stack([chosen - logits.logsumexp(1), chosen == logits.amax(1)])
            counts = [int(options[number].scored.sum()) for number in numbers]
            for number, values in zip(
                numbers, per_token.cpu().double().split(counts, 1), strict=True
            ):
                scores[number] = OptionScore(values[0].tolist(), bool(values[1].all()))
        return [scores[number] for number in range(len(options))]

    def _passes(self, options: Sequence[Option]) -> Iterator[Sequence[int]]:
        # Without packing nothing is shared, and logits are made for every token.
        most = _PASS_TOKENS if self._is_packed else _FOREST_TOKENS
        for numbers in in_forests(options, _FOREST_TOKENS):
            longest = max(len(options[number].tokens) for number in numbers)
            yield from itertools.batched(numbers, max(1, most // longest))

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def write(self, drafts: Sequence[Generation]) -> Iterator[Generation]:
        switch = self._decoder.long_rope.short_length or math.inf
        if self._takes_pages:
            self._inner.set_attn_implementation(self._own_attention)
            short = [draft for draft in drafts if len(draft.prompt) + draft.limit - 1 <= switch]
            yield from write_paged(self._paged, short)
        self._inner.set_attn_implementation(self._usual_attention)
        for draft in [draft for draft in drafts if not draft.is_done]:
            # Where LongRoPE switches, the cache is stale, and the text is read again.
            for most_tokens in (switch, math.inf):
                if _goes_on(draft, most_tokens):
                    self._write_alone(draft, most_tokens)
            yield draft

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def hidden_states(self, tokens: Sequence[int], layers: Sequence[int]) -> list[Any]:
        states = self._alone(tokens, output_hidden_states=True).hidden_states
        return [states[layer][0].float().cpu().numpy() for layer in layers]

    def close(self) -> None:
        """Do nothing, since the model runs in this process."""

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _pages_give_usual_logits(self, model: Model) -> bool:
        """Return whether the cache is all that a token needs of the earlier ones.

        It is not in a family with a convolution or another state beside its attention.
        """
        positions = np.arange(min(5, model.seq_len))
        tokens = (positions * 7 + 3) % model.vocab_size
        usual = self._alone(tokens.tolist()).logits[0, -1].float()
        self._inner.set_attn_implementation(self._own_attention)
        orders = np.tile(np.arange(PAGE), (2, 1))
        self._paged.start(Places(orders, orders, np.array([[0] * PAGE, [PAGE] * PAGE])))
        for part in (positions[:-1], positions[-1:]):
            row = (tokens[part], part, part, PAGE + part, [1])
            paged = self._paged.predict(next(in_steps([row], (1, len(part)), 1)))[-1]
        error = (paged - usual).abs().max() / usual.abs().max()
        return bool(error <= TOLERANCES[getattr(torch, model.dtype)])

    def _alone(self, tokens: Sequence[int], **options: Any) -> Any:
        self._inner.set_attn_implementation(self._usual_attention)
        options |= {"logits_to_keep": 1} if self._decoder.keeps_some_logits else {}
        return self._inner(input_ids=self._placed([list(tokens)]), use_cache=False, **options)

    def _write_alone(self, draft: Generation, most_tokens: float) -> None:
        def force(_: Any, logits: Any) -> Any:
            if _goes_on(draft, most_tokens):  # On a GPU, `generate` may take a step too many.
                extend([draft], logits.float(), self._paged.arrays)
            forced = torch.full_like(logits, -np.inf)
            forced[0, draft.steps[-1].token] = 0
            return forced

        tokens = self._placed([draft.tokens])
        self._inner.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=draft.limit,
            logits_processor=[force],
            stopping_criteria=[
                lambda *_, **__: self._placed([not _goes_on(draft, most_tokens)]).bool()
            ],
        )

    def _placed(self, numbers: Any) -> Any:
        return torch.tensor(numbers, dtype=torch.int64, device=self._device)


def _goes_on(draft: Generation, most_tokens: float) -> bool:
    return not draft.is_done and len(draft.prompt) + len(draft.written) <= most_tokens


def _free_bytes(gpu: int) -> int:
    """Return what a GPU has left, within the share of it that `plan` counts on."""
    free, total = torch.cuda.mem_get_info(gpu)
    return int(free - (1 - GPU_MEMORY_SHARE) * total)
