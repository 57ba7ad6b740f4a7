"""NVFP4, and Four Over Six (arXiv 2512.02010), simulated in float32."""

import functools
from typing import Literal, NamedTuple

import torch
from recipe import Rule
from torch import Tensor

Layout = Literal["rows", "tiles", "rotated columns"]
"""What shares a scale: 16 values of a row; 16 x 16, so that a matrix and its transpose come out
alike; or 16 of a column after a Hadamard rotation, which cancels in a product of two such."""
BLOCK = 16
_DIMENSIONS = {"run": (1,), "tile": (1, 3)}
_E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_E4M3_MAX = 448
_FOUR_OVER_SIX_MAX = 256
"""The largest scale that E4M3 still holds once it is multiplied by 1.5."""
_HADAMARD_SIGNS = "+++-+------+-+--"


class Quantized(NamedTuple):
    scaled: Tensor
    """Each element times its block's scale: six bits, which even bfloat16 holds exactly."""
    scales: Tensor
    """One for each block, in a shape that broadcasts."""
    tensor_scale: Tensor

    @property
    def elements(self) -> Tensor:
        return torch.where(self.scales > 0, self.scaled / self.scales, 0)

    @property
    def decoded(self) -> Tensor:
        return self.scaled * self.tensor_scale


def round_e2m1(values: Tensor, noise: Tensor | None = None) -> Tensor:
    """To the nearest, with ties to the even code; or stochastically, with noise from 0 to 1."""
    values = values.clamp(-6, 6)
    size = values.abs()
    gap = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    gaps = values * torch.where(size < 2, 2.0, torch.where(size < 4, 1.0, 0.5))
    return gap * (gaps.round() if noise is None else (gaps + noise).floor())


def round_e4m3(scales: Tensor) -> Tensor:
    """To the nearest, for values that are not negative."""
    scales = scales.clamp(max=_E4M3_MAX)
    power_of_two = (scales.view(torch.int32) & 0x7F800000).view(torch.float32)
    gap = power_of_two.clamp(min=2.0**-6) / 8
    return (scales / gap).round() * gap


def quantize(
    matrix: Tensor, layout: Layout, rule: Rule, seeds: Tensor | None = None, fused: bool = False
) -> Quantized:
    """With two `seeds`, rounding is stochastic. `fused` compiles the passes over the matrix."""
    blocks, within = _blocks(matrix.float(), layout)
    maxima, rounded = _FUSED if fused else (_maxima, _rounded)
    largest = maxima(blocks, within)
    is_static, top = rule.startswith("static"), 4 if rule == "static_4" else 6
    tensor_scale = largest.amax() / (top * (_E4M3_MAX if is_static else _FOUR_OVER_SIX_MAX))
    ideal = largest / (top * tensor_scale.clamp(min=torch.finfo(torch.float32).tiny))
    scales = [round_e4m3(ideal * factor) for factor in ([1] if is_static else [1, 1.5])]
    units = [torch.where(scale > 0, scale * tensor_scale, torch.inf) for scale in scales]
    scaled, chosen = rounded(blocks, within, rule, seeds, scales, units, tensor_scale)
    return Quantized(scaled, chosen, tensor_scale)


def _blocks(matrix: Tensor, layout: Layout) -> tuple[Tensor, str]:
    if layout == "rows":
        return matrix.reshape(-1, BLOCK), "run"
    runs = matrix.unflatten(0, (-1, BLOCK))
    if layout == "tiles":
        return runs.unflatten(2, (-1, BLOCK)), "tile"
    return hadamard(matrix.device).T @ runs, "run"


def _maxima(blocks: Tensor, within: str) -> Tensor:
    return blocks.abs().amax(_DIMENSIONS[within], keepdim=True)


def _rounded(
    blocks: Tensor,
    within: str,
    rule: Rule,
    seeds: Tensor | None,
    scales: list[Tensor],
    units: list[Tensor],
    tensor_scale: Tensor,
) -> tuple[Tensor, Tensor]:
    """The scaled elements and the scales. A second candidate wins only if it is strictly better."""
    noises = (None, None) if seeds is None else _two_uniforms(blocks, seeds)
    candidates = [
        round_e2m1(blocks / unit, noise) * scale
        for scale, unit, noise in zip(scales, units, noises, strict=False)
    ]
    if len(candidates) == 1:
        return candidates[0], scales[0]

    def error(scaled: Tensor) -> Tensor:
        apart = (scaled * tensor_scale - blocks).abs()
        if rule == "abs_max":
            return apart.amax(_DIMENSIONS[within], keepdim=True)
        return (apart.square() if rule == "mse" else apart).sum(_DIMENSIONS[within], keepdim=True)

    six, four = candidates
    is_better = error(four) < error(six)
    return torch.where(is_better, four, six), torch.where(is_better, scales[1], scales[0])


# Apart from the scales, which one program would compute anew for every few elements.
_FUSED = tuple(
    torch.compile(one, dynamic=True, fullgraph=True, recompile_limit=64)
    for one in (_maxima, _rounded)
)


@functools.cache
def hadamard(device: torch.device) -> Tensor:
    """diag(signs) H / 4, with Sylvester's H."""
    index = torch.arange(BLOCK, device=device)
    shared_bits = index[:, None] & index
    flips = sum((shared_bits >> bit) & 1 for bit in range(4))
    negative = sum(1 << row for row, sign in enumerate(_HADAMARD_SIGNS) if sign == "-")
    return 0.25 - 0.5 * ((flips + (negative >> index[:, None])) & 1)


def pack(elements: Tensor) -> Tensor:
    """Two codes to a byte along the last dimension, the first in the low half."""
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, device=elements.device)
    codes = torch.searchsorted(magnitudes, elements.abs()) + 8 * elements.signbit()
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def _two_uniforms(like: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
    """The halves of a hash of each position. torch's own generator does not vectorize on a CPU."""
    bits = torch.arange(like.numel(), dtype=torch.int32, device=like.device).view(like.shape)
    bits = (bits ^ seeds[0]) * 0x2C1B3C6D + seeds[1]
    for multiplier in (0x7FEB352D, 0x297A2D39):
        bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * multiplier
    high = (bits >> 16) & 0xFFFF
    return (high + 0.5) * 2.0**-16, (((bits ^ high) & 0xFFFF) + 0.5) * 2.0**-16
