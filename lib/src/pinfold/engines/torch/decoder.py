"""A model of transformers on packed rows."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from pinfold.data.batching.rows import PADDING_SEGMENT
from pinfold.engines.torch.attention import PackedRows
from pinfold.engines.torch.batches import Batch
from pinfold.engines.torch.long_rope import LongRope
from pinfold.engines.torch.losses import fused_losses, token_losses
from pinfold.engines.torch.sharing import SharedRows

PACKED_ATTENTION = "pinfold"
_rows: contextvars.ContextVar[Any] = contextvars.ContextVar("rows")
"""The layout of the pass that is under way. Each layer calls its `attend`."""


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


AttentionInterface.register(PACKED_ATTENTION, _attend)
AttentionMaskInterface.register(PACKED_ATTENTION, _Mask)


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
        self, inner: Any, device: Any, loss: Callable[["Decoder", Batch], Batch] | None = None
    ) -> None:
        super().__init__()
        self.inner, self._device, self._loss = inner.eval(), device, loss
        self.keeps_some_logits = "logits_to_keep" in inspect.signature(inner.forward).parameters
        config = inner.config.get_text_config()
        self.aux_weight = getattr(config, "router_aux_loss_coef", 0) or getattr(
            config, "aux_loss_coef", 0
        )
        self._fused: Callable[..., tuple[Any, Any]] | None = None
        self.long_rope = LongRope(inner)

    @property
    def is_packed(self) -> bool:
        return bool(self.inner.config._attn_implementation == PACKED_ATTENTION)

    def use_packed_attention(self) -> None:
        """Take packed rows from now on. `why_not_packed` says whether that is right."""
        self.inner.set_attn_implementation(PACKED_ATTENTION)

    def forward(self, batch: OnHost) -> Batch:
        return self._loss(self, batch.tensors) if self._loss else batch.tensors

    def placed(self, tensor: Any) -> Any:
        return tensor.to(self._device, non_blocking=True)

    def predict(self, batch: Batch, with_aux: bool = False) -> tuple[Any, Any, Any]:
        """Return the logits and targets at weighted places, and the experts' auxiliary loss."""
        logits, aux = self._outputs(batch, with_aux, lambda output: output.logits)
        return logits.float(), self.targets(batch), aux

    def losses(self, batch: Batch, with_aux: bool = False) -> tuple[Any, Any, Any]:
        """Return each target's loss and log-sum-exp of logits, and the auxiliary loss."""
        if not self._fused:
            logits, targets, aux = self.predict(batch, with_aux)
            return *token_losses(logits, targets), aux
        hidden, aux = self._head_inputs(batch, with_aux)
        return *self._fused(self.inner.get_output_embeddings(), hidden, self.targets(batch)), aux

    def from_logits(
        self, function: Callable[..., tuple[Any, Any]], batch: Batch, ids: Any, with_aux: bool
    ) -> tuple[Any, Any, Any]:
        """Return `function(logits, ids)` at the weighted places, and the auxiliary loss.

        If the loss is fused, the function gets a block of those places at a time.
        """
        if not self._fused:
            logits, _, aux = self.predict(batch, with_aux)
            return *function(logits, ids), aux
        hidden, aux = self._head_inputs(batch, with_aux)
        return *self._fused(self.inner.get_output_embeddings(), hidden, ids, function=function), aux

    def _head_inputs(self, batch: Batch, with_aux: bool) -> tuple[Any, Any]:
        head, taken = self.inner.get_output_embeddings(), []

        def take(module: Any, inputs: tuple[Any, ...]) -> Any:
            taken.append(inputs[0])
            return inputs[0][:, :0]

        with head.register_forward_pre_hook(take):
            return self._outputs(batch, with_aux, lambda _: taken[0])

    def has_plain_head(self) -> bool:
        """Return whether the logits are just the head's product, and not, say, capped after it."""
        head, outputs = self.inner.get_output_embeddings(), []
        if type(head).forward is not torch.nn.Linear.forward:
            return False
        watching = head.register_forward_hook(lambda *call: outputs.append(call[2].clone()))
        with watching, torch.no_grad():
            logits = self.logits(torch.arange(2)[None])
        return len(outputs) == 1 and torch.equal(outputs[0], logits)

    def fuse_loss(self, tokens_at_once: int, is_compiled: bool) -> None:
        """Switch a model with a plain head to the fused loss."""
        self._fused = functools.partial(
            fused_losses, tokens_at_once=tokens_at_once, is_compiled=is_compiled
        )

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
            output, places = self.on_packed(tokens[real], positions, places, is_long, **options)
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

    def in_layout(self, layout: Any, tokens: Any, positions: Any, **options: Any) -> Any:
        """Run the model on a row of tokens, whose attention is the `attend` of `layout`."""
        _rows.set(layout)
        ids, positions = (self.placed(tensor[None]) for tensor in (tokens, positions))
        return self.inner(input_ids=ids, position_ids=positions, use_cache=False, **options)

    def on_packed(
        self, tokens: Any, positions: Any, wanted: Any, is_long: Any = None, **options: Any
    ) -> tuple[Any, Any]:
        """Run the model on a packed row. Return its output and the `wanted` logits' indices."""
        # A short and a long document have other frequencies, and so cannot share their opening.
        keys = tokens if is_long is None else 2 * tokens + is_long
        # The auxiliary loss counts tokens, and so needs all of them.
        rows = SharedRows(keys, positions, not options, self._device)
        places = rows.places[wanted]
        if self.keeps_some_logits:
            distinct, places = places.unique(return_inverse=True)
            options["logits_to_keep"] = self.placed(distinct)
        with self.long_rope.choosing(None if is_long is None else is_long[rows.kept][None]):
            output = self.in_layout(rows, tokens[rows.kept], positions[rows.kept], **options)
        return output, places
