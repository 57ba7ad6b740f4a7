"""The published decoder. It has Qwen3's shape, and Qwen3's names for the export."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from linear import Linear
from recipe import Recipe, Rule
from torch import Tensor, nn

import pinfold as pf
from pinfold.torch import PackedRows


class Block(nn.Module):
    def __init__(self, shape: pf.Transformer, rule: Rule | None, emulate_bfloat16: bool) -> None:
        super().__init__()
        linear = functools.partial(Linear, rule=rule, emulate_bfloat16=emulate_bfloat16)
        norm = functools.partial(nn.RMSNorm, eps=shape.norm_eps)
        width, self.head_size = shape.width, shape.effective_head_size
        queries, keys = shape.heads * self.head_size, shape.effective_kv_heads * self.head_size
        self.input_layernorm, self.post_attention_layernorm = norm(width), norm(width)
        self.self_attn = nn.ModuleDict(
            {
                "q_proj": linear(width, queries),
                "k_proj": linear(width, keys),
                "v_proj": linear(width, keys),
                "o_proj": linear(queries, width),
                "q_norm": norm(self.head_size),
                "k_norm": norm(self.head_size),
            }
        )
        self.mlp = nn.ModuleDict(
            {
                "gate_proj": linear(width, shape.mlp_width),
                "up_proj": linear(width, shape.mlp_width),
                "down_proj": linear(shape.mlp_width, width),
            }
        )

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, rows: PackedRows) -> Tensor:
        attention, mlp, normed = self.self_attn, self.mlp, self.input_layernorm(hidden)
        query, key, value = (
            projection(normed).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        query = _rotated(attention.q_norm(query.float()), cos, sin)
        key = _rotated(attention.k_norm(key.float()), cos, sin)
        mixed = rows.attend(query, key, value)
        hidden = hidden + attention.o_proj(mixed.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(hidden)
        return hidden + mlp.down_proj(
            nn.functional.silu(mlp.gate_proj(normed)) * mlp.up_proj(normed)
        )


class Decoder(nn.Module):
    def __init__(self, shape: pf.Transformer, recipe: Recipe) -> None:
        super().__init__()
        self.shape, self.quantized_blocks = shape, shape.layers - recipe.precise_blocks
        rules = [recipe.rule] * self.quantized_blocks + [None] * recipe.precise_blocks
        self.model = nn.ModuleDict(
            {
                "embed_tokens": nn.Embedding(shape.vocab_size, shape.width),
                "layers": nn.ModuleList(Block(shape, r, recipe.emulate_bfloat16) for r in rules),
                "norm": nn.RMSNorm(shape.width, shape.norm_eps),
            }
        )
        nn.init.normal_(self.model.embed_tokens.weight, std=0.02)
        self.lm_head = Linear(shape.width, shape.vocab_size, None, recipe.emulate_bfloat16)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        tokens, weights = batch["tokens"], batch["weights"]
        with self._noting_errors() as errors:
            logits = self._logits(tokens, batch["segments"]).float().flatten(0, 1)
        losses = nn.functional.cross_entropy(logits, tokens.roll(-1, 1).flatten(), reduction="none")
        sums = {"loss": (losses * weights.flatten()).sum()}
        if errors:
            of_inputs, of_weights = torch.stack(errors).mean(0) * weights.sum()
            sums |= {"input_error": of_inputs, "weight_error": of_weights}
        return sums

    def logits(self, tokens: Tensor) -> Tensor:
        """Of the master weights, which are what is exported: nothing is rounded."""
        layers = [layer for layer in self.modules() if isinstance(layer, Linear)]
        usual = [(layer.rule, layer.emulate_bfloat16) for layer in layers]
        for layer in layers:
            layer.rule, layer.emulate_bfloat16 = None, False
        logits = self._logits(tokens, torch.zeros_like(tokens))
        for layer, settings in zip(layers, usual, strict=True):
            layer.rule, layer.emulate_bfloat16 = settings
        return logits

    def _logits(self, tokens: Tensor, segments: Tensor) -> Tensor:
        size, device = self.shape.effective_head_size, tokens.device
        speeds = 1 / self.shape.rope_theta ** (torch.arange(0, size, 2, device=device) / size)
        angles = torch.arange(tokens.shape[1], device=device)[:, None] * speeds
        rows = PackedRows(segments)
        hidden, cos, sin = self.model.embed_tokens(tokens), angles.cos(), angles.sin()
        for block in self.model.layers:
            hidden = block(hidden, cos, sin, rows)
        return self.lm_head(self.model.norm(hidden))

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[list[Tensor]]:
        """In evaluation only."""
        errors: list[Tensor] = []

        def note(layer: Linear, inputs: tuple[Tensor]) -> None:
            errors.append(layer.errors(*inputs))

        with contextlib.ExitStack() as hooks:
            for layer in self.model.layers[: self.quantized_blocks].modules():
                if isinstance(layer, Linear) and not self.training:
                    hooks.enter_context(layer.register_forward_pre_hook(note))
            yield errors


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
