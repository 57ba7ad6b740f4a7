"""Sampling from a model that is being trained."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from pinfold.engines.tokenwise import Extend
from pinfold.engines.torch.cpu_products import restore_linear_layers, speed_up_linear_layers
from pinfold.engines.torch.decoder import Decoder
from pinfold.engines.torch.devices import gathered
from pinfold.engines.torch.filling import stand_in_for_parameters
from pinfold.engines.torch.writing import Writer, free_bytes
from pinfold.inference.sizing import Sizing
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import warn_once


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
        self._writer = self._writer or self._new_writer(model)
        self._take_weights(model, self._run.train.compute_type)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # So that what training has freed counts as free.
            self._writer.paged.free = free_bytes(self._device.index)
        else:
            speed_up_linear_layers(self._twin.inner, self._sizing.rows, self._run.model.is_native)
        yield self._writer.write
        self._writer.paged.release()
        for tensor in self._twin.inner.parameters():
            tensor.data = tensor.new_zeros(()).expand(tensor.shape)
        restore_linear_layers(self._twin.inner)

    def _new_writer(self, model: Decoder) -> Writer:
        shape = self._run.model
        if not shape.is_native:
            # In bfloat16 the proof could depend on the step at which a run resumes.
            self._take_weights(model, "float32")
        writer = Writer(self._twin, self._sizing, self._device, self._run.train.seq_len)
        if not writer.choose_attention(model.is_packed, is_proved=shape.is_native):
            warn_once(f"This {shape.architecture} is sampled one text at a time, which is slow.")
        writer.paged.release()
        return writer

    def _take_weights(self, model: Decoder, dtype: str) -> None:
        inner, narrow = self._twin.inner, getattr(torch, dtype)
        kept_wide = set(getattr(inner, "_keep_in_fp32_modules_strict", None) or ())
        trained = dict(model.inner.named_parameters())
        for name, tensor in inner.named_parameters():
            is_narrowed = tensor.is_floating_point() and not kept_wide & {*name.split(".")}
            whole = gathered(trained[name])
            tensor.data = whole.to(narrow) if is_narrowed else whole
        for name, buffer in model.inner.named_buffers(remove_duplicate=False):
            owner, _, key = name.rpartition(".")
            setattr(inner.get_submodule(owner), key, gathered(buffer))
