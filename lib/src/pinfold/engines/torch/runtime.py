"""Scoring and sampling with transformers, for any causal family."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pinfold.data.batching.rows import PADDING_SEGMENT
from pinfold.data.batching.trees import in_forests
from pinfold.data.tokens.questions import Option
from pinfold.engines import processor
from pinfold.engines.torch.attention import avoid_cudnn_attention
from pinfold.engines.torch.batches import one_a_row
from pinfold.engines.torch.cpu_products import speed_up_linear_layers
from pinfold.engines.torch.decoder import Decoder
from pinfold.engines.torch.loading import load_model
from pinfold.engines.torch.packing import why_not_packed
from pinfold.engines.torch.writing import Writer, free_bytes
from pinfold.inference.generation import Generation
from pinfold.inference.model import Model
from pinfold.inference.runtime import OptionScore
from pinfold.inference.sizing import Sizing
from pinfold.machine import usable_cores

_FOREST_TOKENS, _PASS_TOKENS = 1024, 16_384
"""The token limits of a scoring pass: with shared tokens counted once, and with all counted."""


class TorchRuntime:
    def __init__(self, model: Model, device: Any = None) -> None:
        """Load a model onto all GPUs, or onto the `device` of a trainer that has set torch up."""
        gpus = range(min(torch.cuda.device_count(), model.shape.layers))
        devices = [torch.device("cuda", number) for number in gpus] or [torch.device("cpu")]
        devices = [device] if device else devices
        is_cpu = devices[0].type == "cpu"
        if is_cpu and not device:
            processor.keep_freed_memory()
            # Setting the number also makes MKL start threads within attention's own threads.
            if torch.get_num_threads() != usable_cores():
                torch.set_num_threads(usable_cores())
        avoid_cudnn_attention()
        inner = load_model(model, devices)
        self._decoder = Decoder(inner, devices[0]).eval()
        sizing = Sizing(model.shape, model.dtype, "cpu" if is_cpu else "gpu", len(devices))
        self._writer = Writer(self._decoder, sizing, devices[0], model.seq_len)
        self._is_packed = not why_not_packed(self._decoder, model.seq_len)
        if is_cpu:
            speed_up_linear_layers(inner, sizing.rows, frees_weights=model.shape.is_native)
        else:
            self._writer.paged.free = min(free_bytes(gpu.index) for gpu in devices)
        self._writer.choose_attention(self._is_packed)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def score(self, options: Sequence[Option]) -> list[OptionScore]:
        def judge(logits: Any, targets: Any) -> tuple[Any, Any]:
            chosen = logits.gather(1, targets[:, None])[:, 0]
            return chosen - logits.logsumexp(1), chosen == logits.amax(1)

        judged = self._by_option(options, judge)
        return [OptionScore(own.tolist(), bool(were_top.all())) for own, were_top in judged]

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def likeliest(
        self, options: Sequence[Option], count: int, vocab_size: int
    ) -> list[tuple[Any, Any]]:
        def choose(logits: Any, _: Any) -> tuple[Any, Any]:
            values, ids = logits[:, :vocab_size].topk(count)
            return values - logits.logsumexp(1, keepdim=True), ids

        return self._by_option(options, choose)

    def write(self, drafts: Sequence[Generation]) -> Iterator[Generation]:
        yield from self._writer.write(drafts)

    def _by_option(
        self, options: Sequence[Option], function: Callable[[Any, Any], tuple[Any, Any]]
    ) -> list[tuple[Any, Any]]:
        """Return each option's part of `function(logits, targets)`, as NumPy arrays."""
        self._writer.use_own_attention()
        results: dict[int, tuple[Any, Any]] = {}
        for numbers in self._passes(options):
            batch = one_a_row([options[number] for number in numbers])
            # A last token is only a target. It may lie past the model's last position.
            lasts = [len(options[number].tokens) - 1 for number in numbers]
            batch["segments"][range(len(numbers)), lasts] = PADDING_SEGMENT
            logits, targets, _ = self._decoder.predict(batch)
            ends = np.cumsum([options[number].scored.sum() for number in numbers])[:-1]
            parts = (np.split(values.cpu().numpy(), ends) for values in function(logits, targets))
            results |= dict(zip(numbers, zip(*parts, strict=True), strict=True))
        return [results[number] for number in range(len(options))]

    def _passes(self, options: Sequence[Option]) -> Iterator[Sequence[int]]:
        # Without packing nothing is shared, and logits are made for every token.
        most = _PASS_TOKENS if self._is_packed else _FOREST_TOKENS
        for numbers in in_forests(options, _FOREST_TOKENS):
            longest = max(len(options[number].tokens) for number in numbers)
            yield from itertools.batched(numbers, max(1, most // longest))

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def hidden_states(self, tokens: Sequence[int], layers: Sequence[int]) -> list[Any]:
        states = self._writer.alone(tokens, output_hidden_states=True).hidden_states
        return [states[layer][0].float().cpu().numpy() for layer in layers]

    def close(self) -> None:
        """Do nothing, since the model runs in this process."""
