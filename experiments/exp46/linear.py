"""A linear layer whose three products take NVFP4 operands."""

from typing import Any, cast

import torch
from nvfp4 import Layout, quantize
from recipe import Rule
from torch import Tensor, nn


class Linear(nn.Module):
    """With no rule, it keeps high precision. The weight is always a float32 master copy."""

    def __init__(
        self, inputs: int, outputs: int, rule: Rule | None, emulate_bfloat16: bool
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs).normal_(std=0.02))
        self.rule, self.emulate_bfloat16 = rule, emulate_bfloat16

    def forward(self, inputs: Tensor) -> Tensor:
        if self.rule is None and self.emulate_bfloat16:
            return _narrowed(nn.functional.linear(_narrowed(inputs), _narrowed(self.weight)))
        if self.rule is None:
            return nn.functional.linear(inputs, self.weight)
        device = inputs.device
        seeds = torch.randint(2**31 - 1, (2, 2), dtype=torch.int32, device=device)
        with torch.autocast(device.type, enabled=False):
            outputs = _Fp4Product.apply(inputs.flatten(0, -2), self.weight, seeds, self.rule)
        outputs = outputs.unflatten(0, inputs.shape[:-1])
        return outputs if torch.is_autocast_enabled(device.type) else outputs.float()

    def errors(self, inputs: Tensor) -> Tensor:
        """Of the forward product's input and weight: squared error over squared size."""
        operands: dict[Layout, Tensor] = {
            "rows": inputs.flatten(0, -2).float(),
            "tiles": self.weight,
        }
        found, is_narrow = (
            [],
            self.emulate_bfloat16 or torch.is_autocast_enabled(inputs.device.type),
        )
        for layout, exact in operands.items():
            rounded = _narrowed(exact) if is_narrow else exact
            if self.rule:
                rounded = quantize(exact, layout, self.rule).decoded
            found.append((rounded.view_as(exact) - exact).square().sum() / exact.square().sum())
        return torch.stack(found)


class _Fp4Product(torch.autograd.Function):
    @staticmethod
    def forward(saved: Any, inputs: Tensor, weight: Tensor, seeds: Tensor, rule: Rule) -> Tensor:
        saved.save_for_backward(inputs, weight, seeds)
        saved.how = how = (rule, torch.compiler.is_compiling())
        (rows, a), (tiles, b) = _operand(inputs, "rows", *how), _operand(weight, "tiles", *how)
        return _rescaled(rows @ tiles.T, a * b)

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (inputs, weight, seeds), how = saved.saved_tensors, saved.how
        rows, a = _operand(gradient, "rows", *how, seeds[0])
        tiles, b = _operand(weight, "tiles", *how)
        left, c = _operand(gradient, "rotated columns", *how, seeds[1])
        right, d = _operand(inputs, "rotated columns", *how)
        of_inputs, of_weight = _rescaled(rows @ tiles, a * b), _rescaled(left.T @ right, c * d)
        return of_inputs.to(inputs.dtype), of_weight.to(weight.dtype), None, None


def _quantized(
    matrix: Tensor, layout: str, rule: str, fused: bool, seeds: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The matrix in NVFP4, apart from its tensor scale."""
    seeds = None if seeds is None else seeds.clone()
    found = quantize(
        matrix.detach().contiguous(), cast(Layout, layout), cast(Rule, rule), seeds, fused
    )
    return found.scaled.reshape(matrix.shape).to(_operand_type(matrix)), found.tensor_scale


def _operand_type(matrix: Tensor) -> torch.dtype:
    """Either holds an operand exactly. Most CPUs multiply bfloat16 slowly."""
    return torch.float32 if matrix.device.type == "cpu" else torch.bfloat16


# A block has 42 operands. Traced into it, they take minutes to compile; as one operator of any
# size, they share a few small programs.
_operand = torch.library.custom_op("exp46::operand", _quantized, mutates_args=())
_operand.register_fake(
    lambda matrix, *_: (
        matrix.new_empty(matrix.shape, dtype=_operand_type(matrix)),
        matrix.new_empty((), dtype=torch.float32),
    )
)


def _rescaled(product: Tensor, scale: Tensor) -> Tensor:
    return (product.float() * scale).bfloat16()


def _narrowed(values: Tensor) -> Tensor:
    """Rounds the gradient too."""
    return values.bfloat16().float()
