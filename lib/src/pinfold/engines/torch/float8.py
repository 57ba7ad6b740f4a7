"""A matrix product in 8 bits, scaled by each tensor's largest value, so that it has no state."""

from typing import Any

import torch

_MULTIPLE = 16
"""Of every side of a matrix, for the kernel."""


def use_float8(blocks: Any) -> None:
    """In the blocks' plain linear layers, while they train. Adapters and routers are too narrow."""
    for name, module in blocks.named_modules():
        is_plain = type(module) is torch.nn.Linear and ".lora_" not in name
        if is_plain and not (module.in_features % _MULTIPLE or module.out_features % _MULTIPLE):
            module.__class__ = _Float8Linear


class _Float8Linear(torch.nn.Linear):
    def forward(self, inputs: Any) -> Any:
        if not self.training:
            return super().forward(inputs)
        rows = inputs.flatten(0, -2).bfloat16()
        found = float8_product(rows, self.weight.bfloat16()).unflatten(0, inputs.shape[:-1])
        return found if self.bias is None else found + self.bias.bfloat16()


def float8_product(rows: Any, weight: Any) -> Any:
    """`rows @ weight.T`. Its operands are E4M3, and its gradient is taken as E5M2."""
    padded = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % _MULTIPLE))
    return _Product.apply(padded, weight)[: len(rows)]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Any, weight: Any) -> Any:
        narrow = (*_scaled(rows, torch.float8_e4m3fn), *_scaled(weight, torch.float8_e4m3fn))
        context.save_for_backward(*narrow)
        return _product(*narrow)

    @staticmethod
    def backward(context: Any, slope: Any) -> tuple[Any, Any]:
        rows, of_rows, weight, of_weight = context.saved_tensors
        slope, of_slope = _scaled(slope, torch.float8_e5m2)
        is_trained = context.needs_input_grad[1]
        return (
            _product(slope, of_slope, weight.T, of_weight),
            _product(slope.T, of_slope, rows.T, of_rows) if is_trained else None,
        )


def _scaled(tensor: Any, dtype: Any) -> tuple[Any, Any]:
    wide, most = tensor.float(), torch.finfo(dtype).max
    scale = wide.abs().amax().clamp(min=1e-12) / most
    return (wide / scale).clamp(-most, most).to(dtype), scale


def _product(left: Any, of_left: Any, right: Any, of_right: Any) -> Any:
    """`left @ right.T`. The kernel wants both with the summed axis last in memory."""
    sides = left.contiguous(), right.contiguous().T
    return torch._scaled_mm(*sides, of_left, of_right, out_dtype=torch.bfloat16)
