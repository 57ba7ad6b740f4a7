"""Loading a pretrained model for inference, with its blocks spread over devices."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from pinfold.engines.torch import families
from pinfold.engines.torch.blocks import blocks_of
from pinfold.engines.torch.computed import own_parameters
from pinfold.engines.torch.filling import fill
from pinfold.engines.torch.first_weights import stored_or_drawn, stored_weights
from pinfold.inference.model import Model
from pinfold.inference.sizing import device_of_layer


def load_model(model: Model, devices: Sequence[Any]) -> Any:
    """Return a model of transformers. No device ever holds more than its own tensors."""
    loaded, base = (families.empty_model(model.shape, model.seq_len) for _ in range(2))
    spread(loaded, devices, getattr(torch, model.dtype))
    fill(loaded, functools.partial(stored_or_drawn, base, stored_weights(base, model.path), 0))
    return loaded.eval()


def spread(model: Any, devices: Sequence[Any], dtype: Any) -> None:
    """Allocate a model that is on `meta`. Its inputs and outputs are on the first device."""
    homes: dict[Any, Any] = {}
    if len(devices) > 1:
        blocks = blocks_of(model)
        for number, block in enumerate(blocks):
            device = devices[device_of_layer(number, len(blocks), len(devices))]
            homes |= dict.fromkeys(block.modules(), device)
            block.register_forward_pre_hook(
                lambda _, *call, device=device: _moved(call, device), with_kwargs=True
            )
        blocks[-1].register_forward_hook(lambda *call: _moved(call[2], devices[0]))
    kept_wide = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    allocated: dict[Any, Any] = {}  # So that tied weights stay tied.
    for path, module in model.named_modules():
        home = homes.get(module, devices[0])
        for key, empty in own_parameters(module).items():
            is_narrowed = empty.is_floating_point() and not kept_wide & {*path.split("."), key}
            if empty not in allocated:
                kind = dtype if is_narrowed else empty.dtype
                tensor = torch.empty(empty.shape, dtype=kind, device=home)
                allocated[empty] = torch.nn.Parameter(tensor, requires_grad=False)
            setattr(module, key, allocated[empty])
        # Buffers keep their type, since RoPE's frequencies need every bit.
        for key, empty in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, key, torch.empty(empty.shape, dtype=empty.dtype, device=home))


def _moved(tree: Any, device: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)
