"""A matrix product in 8 bits, scaled by each tensor's largest value, so that it has no state."""

from typing import Any

import torch

_MULTIPLE = 16
"""The kernel needs every side of a matrix to be a multiple of this."""


def use_float8(blocks: Any) -> None:
    """Make the blocks' plain linear layers train in float8. Adapters and routers are too narrow."""
    for name, module in blocks.named_modules():
        is_plain = type(module) is torch.nn.Linear and ".lora_" not in name
        if is_plain and not (module.in_features % _MULTIPLE or module.out_features % _MULTIPLE):
            module.__class__ = _Float8Linear


class _Float8Linear(torch.nn.Linear):
    def forward(self, inputs: Any) -> Any:
        if not self.training:
            return super().forward(inputs)
        rows = inputs.flatten(0, -2).bfloat16()
        outputs = float8_product(rows, self.weight.bfloat16()).unflatten(0, inputs.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias.bfloat16()


def float8_product(rows: Any, weight: Any) -> Any:
    """Return `rows @ weight.T`, with the operands in E4M3 and the incoming gradient in E5M2."""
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
        rows, rows_scale, weight, weight_scale = context.saved_tensors
        slope, slope_scale = _scaled(slope, torch.float8_e5m2)
        is_trained = context.needs_input_grad[1]
        return (
            _product(slope, slope_scale, weight.T, weight_scale),
            _product(slope.T, slope_scale, rows.T, rows_scale) if is_trained else None,
        )


def _scaled(tensor: Any, dtype: Any) -> tuple[Any, Any]:
    wide, most = tensor.float(), torch.finfo(dtype).max
    scale = wide.abs().amax().clamp(min=1e-12) / most
    return (wide / scale).clamp(-most, most).to(dtype), scale


def _product(left: Any, left_scale: Any, right: Any, right_scale: Any) -> Any:
    """Return `left @ right.T`. The kernel wants both with the summed axis last in memory."""
    sides = left.contiguous(), right.contiguous().T
    return torch._scaled_mm(*sides, left_scale, right_scale, out_dtype=torch.bfloat16)
