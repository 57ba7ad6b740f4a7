"""ClimaX (Nguyen et al. 2023, arXiv 2301.10343), written from the paper."""

import torch
from forecast import Forecast
from torch import Tensor, nn
from weather import CHANNELS

import pinfold as pf


class Block(nn.Module):
    def __init__(self, shape: pf.Transformer, dropout: float, drop_path: float) -> None:
        super().__init__()
        width, self.heads = shape.width, shape.heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.output = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, shape.mlp_width),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(shape.mlp_width, width),
            nn.Dropout(dropout),
        )
        # A tensor, so that blocks with different rates still share one compiled program.
        self.register_buffer("survival", torch.tensor(1 - drop_path), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        projected = self.query_key_value(self.attention_norm(tokens))
        heads = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        tokens = tokens + self._sometimes(self.output(mixed))
        return tokens + self._sometimes(self.mlp(tokens))

    def _sometimes(self, branch: Tensor) -> Tensor:
        """Stochastic depth: a sample skips the whole branch."""
        if not self.training:
            return branch
        survives = torch.rand(len(branch), 1, 1, device=branch.device) < self.survival
        return branch * (survives / self.survival)


class ClimaX(nn.Module):
    def __init__(self, shape: pf.Transformer, task: Forecast) -> None:
        super().__init__()
        width, self.patch, area = shape.width, task.patch, task.patch**2
        self.grid = (task.rows // task.patch, task.columns // task.patch)
        self.patch_weight = nn.Parameter(torch.empty(CHANNELS, area, width))
        self.patch_bias = nn.Parameter(torch.zeros(CHANNELS, width))
        self.channel_table = nn.Parameter(_sines(torch.arange(CHANNELS), width))
        self.query = nn.Parameter(torch.zeros(1, 1, width))
        self.aggregation = nn.MultiheadAttention(width, shape.heads, batch_first=True)
        places = torch.cartesian_prod(*map(torch.arange, self.grid)).T
        self.position_table = nn.Parameter(torch.cat([_sines(p, width // 2) for p in places], 1))
        self.lead_time = nn.Linear(1, width)
        self.dropout = nn.Dropout(task.dropout)
        rates = torch.linspace(0, task.drop_path, shape.layers).tolist()
        self.blocks = nn.ModuleList(Block(shape, task.dropout, rate) for rate in rates)
        hidden = (m for _ in range(task.head_depth) for m in (nn.Linear(width, width), nn.GELU()))
        self.head = nn.Sequential(nn.LayerNorm(width), *hidden, nn.Linear(width, CHANNELS * area))
        linears = [module for module in self.modules() if isinstance(module, nn.Linear)]
        for weight in (
            self.patch_weight,
            self.aggregation.in_proj_weight,
            *(m.weight for m in linears),
        ):
            nn.init.trunc_normal_(weight, std=0.02)
        for linear in linears:
            nn.init.zeros_(linear.bias)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        state, target = batch["state"], batch["target"]
        forecasts = {"loss": self.predict(state).float()}
        if not self.training:
            forecasts |= {"persistence": state, "climatology": torch.zeros_like(state)}
        return {
            name: (one - target).square().mean((1, 2, 3)).sum() for name, one in forecasts.items()
        }

    def predict(self, state: Tensor) -> Tensor:
        """Batch x channel x latitude x longitude, in and out."""
        (rows, columns), patch, batch = self.grid, self.patch, len(state)
        patches = state.reshape(batch, CHANNELS, rows, patch, columns, patch)
        patches = patches.permute(0, 2, 4, 1, 3, 5).reshape(-1, CHANNELS, patch**2)
        channels = torch.einsum("ncp,cpd->ncd", patches, self.patch_weight)
        channels = channels + (self.patch_bias + self.channel_table)
        query = self.query.expand(len(channels), -1, -1)
        tokens, _ = self.aggregation(query, channels, channels, need_weights=False)
        # The lead time is divided by the longest, and there is only one.
        lead = self.lead_time(state.new_ones(1))
        tokens = self.dropout(
            tokens.reshape(batch, rows * columns, -1) + self.position_table + lead
        )
        for block in self.blocks:
            tokens = block(tokens)
        values = self.head(tokens).reshape(batch, rows, columns, CHANNELS, patch, patch)
        return values.permute(0, 3, 1, 4, 2, 5).reshape(state.shape)


def _sines(places: Tensor, size: int) -> Tensor:
    angles = places[:, None] / 10_000 ** (torch.arange(0, size, 2) / size)
    return torch.cat([angles.sin(), angles.cos()], 1)
