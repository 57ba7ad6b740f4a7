"""A model of transformers on packed rows, with the proof that their documents stay apart."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface

from pinfold.data.batching.rows import PADDING_SEGMENT
from pinfold.engines.torch.attention import PackedRows
from pinfold.engines.torch.batches import Batch
from pinfold.engines.torch.long_rope import LongRope
from pinfold.engines.torch.losses import fused_losses, token_losses
from pinfold.engines.torch.sharing import SharedRows
from pinfold.spec.errors import InputError, describe_error
from pinfold.store.cache import remembered

_PACKED = "pinfold"
_PROOF_LENGTHS = (5, 9, 3)
_TOLERANCE = 1e-3
"""The allowed error of packed logits, relative to the largest logit.

A leak between documents needs no tolerance, because it shows as a gradient.
"""
_rows: contextvars.ContextVar[SharedRows] = contextvars.ContextVar("rows")


class _Mask:
    """The rows' layout, passed as a mask, which every family hands even to recomputed layers."""

    def __init__(self, local_size: int | None = None, **_: Any) -> None:
        self.rows, self.window = _rows.get(), local_size


def _attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: _Mask,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Any, None]:
    for name in ("softcap", "s_aux"):
        if options.get(name) is not None:
            raise NotImplementedError(f"no fused kernel takes its {name}")
    mixed = attention_mask.rows.attend(query, key, value, scaling, attention_mask.window, dropout)
    return mixed.transpose(1, 2), None


AttentionInterface.register(_PACKED, _attend)
AttentionMaskInterface.register(_PACKED, _Mask)


class OnHost:
    """A batch that FSDP does not move to the device, as it would a dict."""

    def __init__(self, tensors: Batch) -> None:
        self.tensors = tensors


class Decoder(torch.nn.Module):
    """A wrapper around a model of transformers, whose `forward` returns the objective's loss.

    Unless it `is_packed`, a row must hold one document. Batches stay on the host, so that laying
    their documents out never waits for a device.
    """

    def __init__(
        self,
        inner: Any,
        loss: Callable[["Decoder", Batch], Batch],
        seq_len: int,
        proof_key: object = None,
    ) -> None:
        """Wrap a model, and prove its packing unless a run with this `proof_key` has done so."""
        super().__init__()
        self.inner, self._loss = inner.eval(), loss
        self.keeps_some_logits = "logits_to_keep" in inspect.signature(inner.forward).parameters
        config = inner.config.get_text_config()
        self.aux_weight = getattr(config, "router_aux_loss_coef", 0) or getattr(
            config, "aux_loss_coef", 0
        )
        self._fused: Callable[..., tuple[Any, Any]] | None = None
        self.long_rope = LongRope(inner)
        self.why_not_packed = self._try_packing_once(seq_len, proof_key)

    @property
    def is_packed(self) -> bool:
        return not self.why_not_packed

    def forward(self, batch: OnHost) -> Batch:
        return self._loss(self, batch.tensors)

    def placed(self, tensor: Any) -> Any:
        return tensor.to(self.inner.get_input_embeddings().weight.device, non_blocking=True)

    def predict(self, batch: Batch, with_aux: bool = False) -> tuple[Any, Any, Any]:
        """Return the logits and targets at weighted places, and the experts' auxiliary loss."""
        logits, aux = self._outputs(batch, with_aux, lambda output: output.logits)
        return logits.float(), self.targets(batch), aux

    def losses(self, batch: Batch, with_aux: bool = False) -> tuple[Any, Any, Any]:
        """Return each target's loss and log-sum-exp of logits, and the auxiliary loss."""
        if not self._fused:
            logits, targets, aux = self.predict(batch, with_aux)
            return *token_losses(logits, targets), aux
        head, taken = self.inner.get_output_embeddings(), []

        def take(module: Any, inputs: tuple[Any, ...]) -> Any:
            taken.append(inputs[0])
            return inputs[0][:, :0]

        with head.register_forward_pre_hook(take):
            hidden, aux = self._outputs(batch, with_aux, lambda _: taken[0])
        return *self._fused(head, hidden, self.targets(batch)), aux

    def fuse_loss(self, tokens_at_once: int, is_compiled: bool) -> bool:
        """Switch to the fused loss, and return whether that was possible.

        It is not if the logits are more than the head's product, as when they are capped.
        """
        head, outputs = self.inner.get_output_embeddings(), []
        if type(head) is not torch.nn.Linear:
            return False
        watching = head.register_forward_hook(lambda *call: outputs.append(call[2].clone()))
        with watching, torch.no_grad(), torch.random.fork_rng([]):
            logits = self.logits(torch.arange(2)[None])
        if len(outputs) == 1 and torch.equal(outputs[0], logits):
            self._fused = functools.partial(
                fused_losses, tokens_at_once=tokens_at_once, is_compiled=is_compiled
            )
        return bool(self._fused)

    def log_probs(self, batch: Batch, with_aux: bool = False) -> tuple[Any, Any]:
        """Return the total log-probability of each row's scored tokens, and the auxiliary loss."""
        losses, _, aux = self.losses(batch, with_aux)
        wanted = self.placed(batch["weights"] > 0)
        return losses.new_zeros(wanted.shape).masked_scatter(wanted, -losses).sum(1), aux

    def scores(self, batch: OnHost) -> Any:
        """Return `log_probs` from outside `forward`, where FSDP must gather the weights again."""
        return self.log_probs(batch.tensors)[0]

    def logits(self, tokens: Any, places: Any = slice(None)) -> Any:
        tokens = tokens.cpu()
        batch = {"tokens": tokens, "segments": 0 * tokens, "weights": 0 * tokens}
        batch["weights"][:, places] = 1
        return self.predict(batch)[0][None]

    def targets(self, batch: Batch) -> Any:
        return self.placed(batch["tokens"].roll(-1, 1)[batch["weights"] > 0])

    def _outputs(self, batch: Batch, with_aux: bool, pick: Callable[[Any], Any]) -> tuple[Any, Any]:
        """Run the model. Return a row for each place with a weight, and the auxiliary loss.

        `pick` chooses the tensor of the model's output from which the rows are taken.
        """
        tokens, segments, wanted = batch["tokens"], batch["segments"], batch["weights"] > 0
        real = segments != PADDING_SEGMENT
        real[0, 0] = True  # A model takes no empty row.
        options = {"output_router_logits": True} if with_aux and self.aux_weight else {}
        if self.is_packed:
            # As one row with no padding. The positions say where each document starts.
            positions = PackedRows(segments).positions[real]
            places = wanted[real].nonzero()[:, 0]
            is_long = self.long_rope.in_long_documents(positions, wanted[real])
            output, places = self._on_packed(tokens[real], positions, places, is_long, **options)
        else:
            width = int(real.any(0).nonzero().max()) + 1
            tokens, real, wanted = tokens[:, :width], real[:, :width], wanted[:, :width]
            inputs = {"input_ids": self.placed(tokens), "attention_mask": self.placed(real.long())}
            positions = torch.arange(tokens.shape[1]).expand_as(tokens)
            with self.long_rope.choosing(self.long_rope.in_long_documents(positions, wanted)):
                output = self.inner(**inputs, use_cache=False, **options)
            places = wanted.flatten().nonzero()[:, 0]
        rows = pick(output).flatten(0, 1)
        if not torch.equal(places, torch.arange(len(rows))):
            rows = rows.index_select(0, self.placed(places))
        return rows, getattr(output, "aux_loss", None) if options else None

    def _on_packed(
        self, tokens: Any, positions: Any, wanted: Any, is_long: Any = None, **options: Any
    ) -> tuple[Any, Any]:
        """Run the model on a packed row. Return its output and the `wanted` logits' indices."""
        device = self.inner.get_input_embeddings().weight.device
        # A short and a long document have other frequencies, and so cannot share their opening.
        keys = tokens if is_long is None else 2 * tokens + is_long
        # The auxiliary loss counts tokens, and so needs all of them.
        _rows.set(rows := SharedRows(keys, positions, not options, device))
        places = rows.places[wanted]
        if self.keeps_some_logits:
            distinct, places = places.unique(return_inverse=True)
            options["logits_to_keep"] = self.placed(distinct)
        ids, positions = (self.placed(tensor[rows.kept][None]) for tensor in (tokens, positions))
        with self.long_rope.choosing(None if is_long is None else is_long[rows.kept][None]):
            output = self.inner(input_ids=ids, position_ids=positions, use_cache=False, **options)
        return output, places

    def _try_packing_once(self, seq_len: int, proof_key: object) -> str | None:
        """Do as `_try_packing` does, but rely on a proof that has succeeded under this key.

        A failure is not remembered, since a proof may also fail for want of memory.
        """
        if not proof_key:
            return self._try_packing(seq_len)
        why_not = None

        def prove() -> str:
            nonlocal why_not
            why_not = self._try_packing(seq_len)
            return "" if why_not else "proved"

        if remembered(proof_key, prove):
            self.inner.set_attn_implementation(_PACKED)
        return why_not

    def _try_packing(self, seq_len: int) -> str | None:
        """Switch the model to packed attention if that is proved right, or else return why not."""
        inner, size = self.inner, self.inner.get_input_embeddings().weight.shape[0]
        lengths = [min(length, seq_len) for length in _PROOF_LENGTHS]
        tokens = torch.randint(size, (sum(lengths),), generator=torch.Generator().manual_seed(0))
        # Documents that opened alike would share those tokens, and with them a gradient.
        tokens[np.cumsum(lengths) - lengths] = torch.arange(len(lengths)) % size
        positions = torch.cat(list(map(torch.arange, lengths)))
        with torch.no_grad():
            alone = torch.cat([self._alone(document) for document in tokens.split(lengths)])
        if self._reach(lambda: self._alone(tokens[: lengths[0]])[0])[1:].any():
            raise InputError(
                f"This {inner.config.model_type} sees later tokens. Take a causal model."
            )
        chunk = getattr(inner.config.get_text_config(), "attention_chunk_size", None)
        if chunk and chunk < seq_len:
            return "its attention is in chunks"
        usual = inner.config._attn_implementation
        why = self._packing_fault(tokens, positions, alone, lengths[-1])
        if why:
            inner.set_attn_implementation(usual)
        return why

    def _packing_fault(self, tokens: Any, positions: Any, alone: Any, last: int) -> str | None:
        def packed() -> Any:
            return self._on_packed(tokens, positions, torch.arange(len(tokens)))[0].logits[0]

        try:
            self.inner.set_attn_implementation(_PACKED)
            if self.inner.config._attn_implementation != _PACKED:
                return "it has attention of its own, or none"
            if self._reach(lambda: packed()[-last:])[:-last].any():
                return "a document's logits depend on the tokens before it"
            with torch.no_grad():
                error = (packed() - alone).abs().max() / alone.abs().max()
        except Exception as failure:  # A family may use its mask in any way.
            return f"it fails on packed rows ({describe_error(failure)[:120]})"
        return None if error <= _TOLERANCE else "a packed document's logits are not its own"

    def _alone(self, tokens: Any) -> Any:
        return self.inner(input_ids=tokens[None], use_cache=False).logits[0]

    def _reach(self, logits: Callable[[], Any]) -> Any:
        """Return, for each token, whether its embedding has any effect on these logits."""
        embedded = []

        def watch(module: Any, inputs: Any, output: Any) -> Any:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        with self.inner.get_input_embeddings().register_forward_hook(watch):
            (gradient,) = torch.autograd.grad(logits().square().sum(), embedded[:1])
        return (gradient.flatten(0, -2) != 0).any(1)
