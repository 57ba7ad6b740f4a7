"""Writing texts with a model of transformers: on a paged cache, or else one at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from pinfold.engines.torch.decoder import Decoder
from pinfold.engines.torch.packing import TOLERANCES
from pinfold.engines.torch.paged import PagedTorch
from pinfold.inference.choosing import extend
from pinfold.inference.generation import Generation
from pinfold.inference.paging import Places, in_steps, write_paged
from pinfold.inference.sizing import PAGE, Sizing
from pinfold.preflight.devices import GPU_MEMORY_SHARE


class Writer:
    def __init__(self, decoder: Decoder, sizing: Sizing, device: Any, seq_len: int) -> None:
        """Take a decoder that still has its usual attention. Then call `choose_attention`."""
        self._decoder, self._inner = decoder, decoder.inner
        self._device, self._seq_len = device, seq_len
        # The model's own generation config could add penalties, or force tokens.
        self._inner.generation_config = GenerationConfig()
        self._usual_attention = self._own_attention = self._inner.config._attn_implementation
        self._takes_pages = False
        self.paged = PagedTorch(decoder, sizing, device)

    def choose_attention(self, is_packed: bool, is_proved: bool = False) -> bool:
        """Use the paged cache, if the model takes packed rows and gives its usual logits on it.

        `is_proved` says that it is known to give them. Return whether the cache is used.
        """
        if is_packed:
            self._decoder.use_packed_attention()
            self._own_attention = self._inner.config._attn_implementation
            self._takes_pages = is_proved or self._pages_give_usual_logits()
        return self._takes_pages

    def use_own_attention(self) -> None:
        """Switch to packed attention if the model takes it, as scoring needs."""
        self._inner.set_attn_implementation(self._own_attention)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def write(self, drafts: Sequence[Generation]) -> Iterator[Generation]:
        switch = self._decoder.long_rope.short_length or math.inf
        if self._takes_pages:
            self.use_own_attention()
            short = [draft for draft in drafts if len(draft.prompt) + draft.limit - 1 <= switch]
            yield from write_paged(self.paged, short)
        self._inner.set_attn_implementation(self._usual_attention)
        for draft in [draft for draft in drafts if not draft.is_done]:
            # Where LongRoPE switches, the cache is stale, and the text is read again.
            for most_tokens in (switch, math.inf):
                if _goes_on(draft, most_tokens):
                    self._write_alone(draft, most_tokens)
            yield draft

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _pages_give_usual_logits(self) -> bool:
        """Return whether the cache is all that a token needs of the earlier ones.

        It is not in a family with a convolution or another state beside its attention.
        """
        positions = np.arange(min(5, self._seq_len))
        tokens = (positions * 7 + 3) % self.paged.sizing.shape.vocab_size
        usual = self.alone(tokens.tolist()).logits[0, -1].float()
        self.use_own_attention()
        orders = np.tile(np.arange(PAGE), (2, 1))
        self.paged.start(Places(orders, orders, np.array([[0] * PAGE, [PAGE] * PAGE])))
        for part in (positions[:-1], positions[-1:]):
            row = (tokens[part], part, part, PAGE + part, [1])
            paged = self.paged.predict(next(in_steps([row], (1, len(part)), 1)))[-1]
        error = (paged - usual).abs().max() / usual.abs().max()
        return bool(error <= TOLERANCES[self._inner.get_input_embeddings().weight.dtype])

    def alone(self, tokens: Sequence[int], **options: Any) -> Any:
        """Run the model on one text, with its usual attention."""
        self._inner.set_attn_implementation(self._usual_attention)
        options |= {"logits_to_keep": 1} if self._decoder.keeps_some_logits else {}
        return self._inner(input_ids=self._placed([list(tokens)]), use_cache=False, **options)

    def _write_alone(self, draft: Generation, most_tokens: float) -> None:
        def force(_: Any, logits: Any) -> Any:
            if _goes_on(draft, most_tokens):  # On a GPU, `generate` may take a step too many.
                extend([draft], logits.float(), self.paged.arrays)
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


def free_bytes(gpu: int) -> int:
    """Return what a GPU has left, within the share of it that `plan` counts on."""
    free, total = torch.cuda.mem_get_info(gpu)
    return int(free - (1 - GPU_MEMORY_SHARE) * total)
