"""Sampling from a model that is being trained."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from pinfold.engines.tokenwise import Extend
from pinfold.engines.torch.cpu_products import speed_up_linear_layers
from pinfold.engines.torch.decoder import Decoder
from pinfold.engines.torch.devices import gathered
from pinfold.engines.torch.filling import stand_in_for_parameters
from pinfold.engines.torch.writing import Writer, free_bytes
from pinfold.inference.sizing import Sizing
from pinfold.nodes.train.spec.run import Run


class PolicySampler:
    """A plain twin of a run's model, which holds weights only while it samples.

    It shares the model's own tensors if those are whole and of the right type. Otherwise each rank
    gathers a copy, so that ranks can sample different numbers of tokens.
    """

    def __init__(self, run: Run, twin: Decoder, device: Any) -> None:
        """Take a twin that is on the `meta` device."""
        self._run, self._twin, self._device = run, twin.eval(), device
        platform = "gpu" if device.type == "cuda" else "cpu"
        self._sizing = Sizing(run.model, run.train.compute_type, platform)
        self._writer: Writer | None = None
        stand_in_for_parameters(twin.inner, device)

    @contextlib.contextmanager
    def with_weights_of(self, model: Decoder) -> Iterator[Extend]:
        self._take_weights(model)
        if not self._writer:
            run = self._run
            self._writer = Writer(self._twin, self._sizing, self._device, run.train.seq_len)
            self._writer.choose_attention(model.is_packed)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # So that what training has freed counts as free.
            self._writer.paged.free = free_bytes(self._device.index)
        yield self._writer.write
        self._writer.paged.release()
        for tensor in self._twin.inner.parameters():
            tensor.data = tensor.new_zeros(()).expand(tensor.shape)
        self._bind_linear_layers()

    def _take_weights(self, model: Decoder) -> None:
        inner, narrow = self._twin.inner, getattr(torch, self._run.train.compute_type)
        kept_wide = set(getattr(inner, "_keep_in_fp32_modules_strict", None) or ())
        trained = dict(model.inner.named_parameters())
        for name, tensor in inner.named_parameters():
            is_narrowed = tensor.is_floating_point() and not kept_wide & {*name.split(".")}
            tensor.data = gathered(trained[name]).to(narrow if is_narrowed else tensor.dtype)
        for name, buffer in model.inner.named_buffers(remove_duplicate=False):
            owner, _, key = name.rpartition(".")
            setattr(inner.get_submodule(owner), key, gathered(buffer))
        self._bind_linear_layers()

    def _bind_linear_layers(self) -> None:
        if self._device.type == "cpu":
            speed_up_linear_layers(self._twin.inner, self._sizing.rows, frees_weights=False)
