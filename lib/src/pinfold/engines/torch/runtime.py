"""Scoring and sampling with transformers, for any causal family."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, GenerationConfig

from pinfold.data.batching.rows import PADDING_SEGMENT
from pinfold.data.batching.trees import in_forests
from pinfold.data.tokens.questions import Option
from pinfold.engines import processor
from pinfold.engines.torch.attention import avoid_cudnn_attention
from pinfold.engines.torch.batches import one_a_row
from pinfold.engines.torch.decoder import Decoder
from pinfold.engines.torch.first_weights import pretrained_model
from pinfold.engines.torch.packing import why_not_packed
from pinfold.inference.generation import Generation
from pinfold.inference.model import Model
from pinfold.inference.runtime import OptionScore
from pinfold.machine import usable_cores

_FOREST_TOKENS, _PASS_TOKENS = 1024, 16_384
"""The token limits of a scoring pass: with shared tokens counted once, and with all counted."""
_ROWS, _BATCH_TOKENS = 64, 32_768


class TorchRuntime:
    def __init__(self, model: Model) -> None:
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if self._device.type == "cpu":
            processor.keep_freed_memory()
            torch.set_num_threads(usable_cores())
        avoid_cudnn_attention()
        self._inner = pretrained_model(model.weights.model, model.seq_len, model.path, self._device)
        # The model's own generation config could add penalties, or force tokens.
        self._inner.generation_config = GenerationConfig()
        self._usual_attention = self._inner.config._attn_implementation
        self._decoder = Decoder(self._inner, self._device).eval()
        if not why_not_packed(self._decoder, model.seq_len):
            self._decoder.use_packed_attention()
        self._is_packed = self._decoder.is_packed
        self._scoring_attention = self._inner.config._attn_implementation
        for module in self._inner.modules() if self._device.type == "cpu" else ():
            if type(module) is torch.nn.Linear:
                module.forward = functools.partial(_linear, module)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def score(self, options: Sequence[Option]) -> list[OptionScore]:
        self._inner.set_attn_implementation(self._scoring_attention)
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
                scores[number] = OptionScore(float(values[0].sum()), bool(values[1].all()))
        return [scores[number] for number in range(len(options))]

    def _passes(self, options: Sequence[Option]) -> Iterator[Sequence[int]]:
        # Without packing nothing is shared, and logits are made for every token.
        most = _PASS_TOKENS if self._is_packed else _FOREST_TOKENS
        for numbers in in_forests(options, _FOREST_TOKENS):
            longest = max(len(options[number].tokens) for number in numbers)
            yield from itertools.batched(numbers, max(1, most // longest))

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def write(self, drafts: Sequence[Generation]) -> None:
        self._inner.set_attn_implementation(self._usual_attention)
        # Where LongRoPE switches, the cache is stale. So short texts are written up to there, and
        # then start again among the long ones.
        for most_tokens in filter(None, [self._decoder.long_rope.short_length, math.inf]):
            self._write_up_to(
                [draft for draft in drafts if _goes_on(draft, most_tokens)], most_tokens
            )

    def _write_up_to(self, drafts: list[Generation], most_tokens: float) -> None:
        """Extend each draft until it is done, or has more than this many tokens."""
        if not self._is_packed:  # Padding might leak into such a model's state too.
            for draft in drafts:
                self._write_alone(draft, most_tokens)
            return
        waiting = sorted(drafts, key=lambda draft: -len(draft.tokens))
        while waiting:
            longest = len(waiting[0].tokens) + max(draft.limit for draft in waiting[:_ROWS])
            count = min(_ROWS, max(1, _BATCH_TOKENS // longest))
            self._write_together(waiting[:count], most_tokens)
            del waiting[:count]

    def _write_together(self, drafts: list[Generation], most_tokens: float) -> None:
        """Extend drafts as one batch. Unlike in `generate`, a row leaves as soon as it is done."""
        rows, cache = [draft.tokens for draft in drafts], DynamicCache(config=self._inner.config)
        width = max(map(len, rows))
        tokens = self._placed([[0] * (width - len(row)) + row for row in rows])
        mask = self._placed([[0] * (width - len(row)) + [1] * len(row) for row in rows])
        alone = self._alone if self._device.type == "cpu" else None
        while drafts:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            logits = self._last_logits(
                tokens, attention_mask=mask, position_ids=positions, past_key_values=cache
            )
            for draft, draft_logits in zip(drafts, logits, strict=True):
                draft.extend(draft_logits, alone)
            going = [number for number, draft in enumerate(drafts) if _goes_on(draft, most_tokens)]
            if len(going) < len(drafts):
                cache.reorder_cache(self._placed(going))
                drafts, mask = [drafts[number] for number in going], mask[going]
            tokens = self._placed([draft.written[-1:] for draft in drafts])
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)

    def _alone(self, tokens: list[int]) -> Any:
        return self._last_logits(self._placed([tokens]))[0]

    def _last_logits(self, tokens: Any, **state: Any) -> Any:
        only_last = {"logits_to_keep": 1} if self._decoder.keeps_some_logits else {}
        output = self._inner(input_ids=tokens, use_cache=bool(state), **state, **only_last)
        return output.logits[:, -1].float().cpu().numpy()

    def _write_alone(self, draft: Generation, most_tokens: float) -> None:
        def force(_: Any, logits: Any) -> Any:
            draft.extend(logits[0].float().cpu().numpy())
            forced = torch.full_like(logits, -np.inf)
            forced[0, (draft.written or [0])[-1]] = 0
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


def _linear(module: Any, inputs: Any) -> Any:
    """Apply a linear layer. For a few rows, MKL is twice as fast with the weights on the left."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if not 1 < len(rows) <= _ROWS or module.bias is not None:
        return torch.nn.functional.linear(inputs, module.weight, module.bias)
    return (module.weight @ rows.T).T.contiguous().view(*inputs.shape[:-1], -1)
