"""What the harness needs to know of the weather model."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from weather import CHANNELS, Samples, States

import pinfold as pf

PUBLISHED = """\
Published, on H100s:
size    GPUs  samples/s  efficiency
tiny       1      26.96
tiny       8     113.13       0.525
small      1      21.62
small      8      97.09       0.561
medium     1       6.51
medium     8      43.51       0.835
medium    16      85.68       0.823"""
_TIME = r"\d{4}(-\d\d(-\d\d(T\d\d(:\d\d)?)?)?)?"


class Forecast(pf.Task):
    rows: int = 180
    columns: int = 360
    patch: int = 4
    head_depth: int = 2
    dropout: float = 0.1
    drop_path: float = 0.1
    train_period: str = "2004-01-01T00/2019-12-31T00"
    validation_period: str = "2020/2020"

    def build(self, run: pf.Run) -> Any:
        from climax import ClimaX

        return ClimaX(run.model, self)

    def examples(self, run: pf.Run, split: str) -> Sequence[Mapping[str, Any]]:
        training = States(run.data.train.path, self.train_period, self.rows, self.columns)
        if split == "train":
            return Samples(training, training.statistics())
        states = States(
            run.data.sources[split].path, self.validation_period, self.rows, self.columns
        )
        if set(states.times) & set(training.times):
            raise pf.InputError("torch.options.validation_period overlaps train_period. Part them.")
        return Samples(states, training.statistics())

    def check(self, run: pf.Run) -> None:
        if (
            min(self.rows, self.columns, self.patch) < 1
            or self.rows % self.patch
            or self.columns % self.patch
        ):
            raise pf.InputError("torch.options.patch must divide rows and columns, all above 0.")
        tokens = self.rows * self.columns // self.patch**2
        needs = {
            f"train.seq_len must be {tokens}, the patches of the grid": run.train.seq_len == tokens,
            "model.width must be a multiple of 4": run.model.width % 4 == 0,
            "model.architecture must be custom": run.model.is_custom,
            "data.mixture must be unset": not run.data.mixture,
            "torch.options.head_depth must be at least 0": self.head_depth >= 0,
            "torch.options.dropout must be at least 0 and below 1": 0 <= self.dropout < 1,
            "torch.options.drop_path must be at least 0 and below 1": 0 <= self.drop_path < 1,
            "A period must be FIRST/LAST, as in 2004-01-01T00/2019": all(
                re.fullmatch(f"{_TIME}/{_TIME}", period)
                for period in (self.train_period, self.validation_period)
            ),
        }
        if unmet := [need for need, is_met in needs.items() if not is_met]:
            raise pf.InputError(f"{'. '.join(unmet)}.")

    def parameters(self, run: pf.Run) -> int:
        model, values = run.model, CHANNELS * self.patch**2
        biases_and_norms = model.layers * (9 * model.width + model.mlp_width) + values
        vectors = 2 * CHANNELS + run.train.seq_len + 9 + self.head_depth
        return self._matrices(run) + biases_and_norms + vectors * model.width

    def flops_per_token(self, run: pf.Run) -> int:
        # The aggregation's keys and values are computed for every channel.
        model = run.model
        matrices = self._matrices(run) + 2 * (CHANNELS - 1) * model.width**2
        # The state itself needs no gradient.
        spared = 2 * CHANNELS * self.patch**2 * model.width
        return (
            6 * matrices - spared + 12 * model.width * (model.layers * run.train.seq_len + CHANNELS)
        )

    def activations_outside_blocks(self, run: pf.Run) -> int:
        return (5 * CHANNELS + 2 * self.head_depth) * run.model.width

    def decays(self, name: str, parameter: Any) -> bool:
        return not name.endswith("_table")

    def summary(self, runs: Sequence[Mapping[str, Any]]) -> str:
        if any("samples_per_second" in run for run in runs):
            return PUBLISHED
        return "\n".join(
            f"{run['name']}: mean squared error {final['eval/loss']:.4f}; persistence has "
            f"{final['eval/persistence']:.4f}, and the mean {final['eval/climatology']:.4f}."
            for run in runs
            if (final := run["final"]).get("eval/loss") is not None
        )

    def _matrices(self, run: pf.Run) -> int:
        width, layers = run.model.width, run.model.layers
        squares = 4 + 4 * layers + self.head_depth
        return width * (
            squares * width + 2 * layers * run.model.mlp_width + 2 * CHANNELS * self.patch**2
        )
