"""The proof, on a model itself, that its packed documents stay apart."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pinfold.engines.torch.decoder import PACKED_ATTENTION, Decoder
from pinfold.spec.errors import InputError, describe_error

_PROOF_LENGTHS = (5, 9, 3)
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
"""The allowed error of packed logits, relative to the largest logit, by their type.

A leak between documents needs no tolerance, because it shows as a gradient.
"""


def why_not_packed(decoder: Decoder, seq_len: int) -> str | None:
    """Return why a model cannot take packed rows, or None if it provably can."""
    inner, size = decoder.inner, decoder.inner.get_input_embeddings().weight.shape[0]
    lengths = [min(length, seq_len) for length in _PROOF_LENGTHS]
    tokens = torch.randint(size, (sum(lengths),), generator=torch.Generator().manual_seed(0))
    # Documents that opened alike would share those tokens, and with them a gradient.
    tokens[np.cumsum(lengths) - lengths] = torch.arange(len(lengths)) % size
    positions = torch.cat(list(map(torch.arange, lengths)))
    with torch.no_grad():
        alone = torch.cat([_alone(decoder, document) for document in tokens.split(lengths)])
    if _reach(decoder, lambda: _alone(decoder, tokens[: lengths[0]])[0])[1:].any():
        raise InputError(f"This {inner.config.model_type} sees later tokens. Take a causal model.")
    chunk = getattr(inner.config.get_text_config(), "attention_chunk_size", None)
    if chunk and chunk < seq_len:
        return "its attention is in chunks"
    usual = inner.config._attn_implementation
    why = _fault(decoder, tokens, positions, alone, lengths[-1])
    inner.set_attn_implementation(usual)
    return why


def _fault(decoder: Decoder, tokens: Any, positions: Any, alone: Any, last: int) -> str | None:
    def packed() -> Any:
        return decoder.on_packed(tokens, positions, torch.arange(len(tokens)))[0].logits[0]

    try:
        decoder.inner.set_attn_implementation(PACKED_ATTENTION)
        if not decoder.is_packed:
            return "it has attention of its own, or none"
        if _reach(decoder, lambda: packed()[-last:])[:-last].any():
            return "a document's logits depend on the tokens before it"
        with torch.no_grad():
            error = (packed() - alone).abs().max() / alone.abs().max()
    except Exception as failure:  # A family may use its mask in any way.
        return f"it fails on packed rows ({describe_error(failure)[:120]})"
    is_close = error <= TOLERANCES[decoder.inner.get_input_embeddings().weight.dtype]
    return None if is_close else "a packed document's logits are not its own"


def _alone(decoder: Decoder, tokens: Any) -> Any:
    return decoder.inner(input_ids=decoder.placed(tokens[None]), use_cache=False).logits[0]


def _reach(decoder: Decoder, logits: Callable[[], Any]) -> Any:
    """Return, for each token, whether its embedding has any effect on these logits."""
    embedded = []

    def watch(module: Any, inputs: Any, output: Any) -> Any:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with decoder.inner.get_input_embeddings().register_forward_hook(watch):
        (gradient,) = torch.autograd.grad(logits().square().sum(), embedded[:1])
    return (gradient.flatten(0, -2) != 0).any(1)
