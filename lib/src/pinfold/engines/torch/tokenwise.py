"""RL and distillation on a model of transformers.

A batch has one row for each sequence. It is told from a batch of plain text by its `columns`.
"""

import contextlib
import functools
from typing import Any

import numpy as np
import torch

from pinfold.data.batching.prepare import Prepared
from pinfold.engines.tokenwise import Extend, LocalTeacher, Tokenwise, in_passes
from pinfold.engines.torch import devices, probes
from pinfold.engines.torch.batches import Batch, one_a_row
from pinfold.engines.torch.decoder import Decoder
from pinfold.engines.torch.losses import TORCH_OPS
from pinfold.engines.torch.policy import PolicySampler
from pinfold.engines.torch.reference import ReferenceEngine
from pinfold.engines.torch.runtime import TorchRuntime
from pinfold.engines.torch.spreading import accumulating
from pinfold.objectives.tokenwise import CANDIDATES, WEIGHTS, Observed, Predictions, TokenBatch
from pinfold.store.location import Location


class TokenwiseEngine(Tokenwise, ReferenceEngine):
    _sums: dict[str, Any]
    """This rank's part of the loss whose gradient has yet to be applied."""

    @property
    def rank(self) -> int:
        return self._rank_info.rank

    @property
    def ranks(self) -> int:
        return self._ranks

    @property
    def folder(self) -> Location | None:
        return Location.parse(self._rank_info.folder) if self._rank_info.folder else None

    @functools.cached_property
    def teacher(self) -> LocalTeacher:
        hardware = self.describe()["hardware"] | {"peak_flops": None, "devices": None}
        return LocalTeacher(self._run, lambda model: TorchRuntime(model, self._device), hardware)

    def evaluate(self, data: Prepared) -> dict[str, float]:
        return self.procedure.validate(data) | super().evaluate(data)

    def probe(self, data: Prepared) -> dict[str, float]:
        return {}

    def gather[T](self, value: T) -> list[T]:
        return devices.from_every_rank(value)

    def log_probs_of(self, batch: TokenBatch, by_reference: bool) -> Any:
        model, seen = self._reference_model if by_reference else self.model, []
        with self._evaluating(model), self._precision():
            for rows, piece in self._passes(TokenBatch(batch.sequences, {})):
                seen.append((rows, model(self._placed(piece))["observed"]))
        return self._joined(batch, seen)[0]

    def add_gradient(self, batch: TokenBatch) -> Observed:
        passes, seen, self._sums = self._passes(batch), [], {}
        for number, (rows, piece) in enumerate(passes, 1):
            with accumulating(self._caller, self._run, is_last=number == len(passes)):
                with self._precision():
                    outputs = self._caller(self._placed(piece))
                # DDP and FSDP take the mean over the ranks that have different rows.
                (outputs["loss"] * self._layout.row_groups).backward()
            seen.append((rows, outputs.pop("observed")))
            self._sums = {n: self._sums.get(n, 0) + value.detach() for n, value in outputs.items()}
        self._join_split_gradients()
        return Observed(*self._joined(batch, seen))

    def update(self, step: int) -> dict[str, float]:
        # Ranks that split tensors have all counted the same rows.
        metrics, self.step = self._update(step, self._sums, self._layout.tensor)(), step
        peak = round(probes.peak_memory_gib(self._device), 3)
        return metrics | {"throughput/peak_memory_gib": peak}

    def _sampling(self) -> contextlib.AbstractContextManager[Extend]:
        return self._sampler.with_weights_of(self.model)

    @functools.cached_property
    def _sampler(self) -> PolicySampler:
        return PolicySampler(self._run, self._build(), self._device)

    def _passes(self, batch: TokenBatch) -> list[tuple[Any, Batch]]:
        """Return this rank's microbatches, each with the rows of the columns that it covers."""
        room, layout = self._batches.microbatch * self._run.train.seq_len, self._layout
        passes = []
        for dealt in in_passes(batch.sequences, layout.row_groups, room, self.model.is_packed):
            # Every rank must call a sharded model equally often, so an idle one repeats a sequence.
            numbers = dealt[layout.row_group] or [0]
            rows, is_idle = batch.rows_of(numbers), not dealt[layout.row_group]
            columns = {
                name: torch.from_numpy(values[rows]) for name, values in batch.columns.items()
            }
            if is_idle and columns:
                columns[WEIGHTS] = 0 * columns[WEIGHTS]
            piece = one_a_row([batch.sequences[number] for number in numbers])
            piece |= {"columns": columns, "lengths": torch.from_numpy(batch.lengths[numbers])}
            passes.append((rows[:0] if is_idle else rows, piece))
        return passes

    def _joined(self, batch: TokenBatch, seen: list[tuple[Any, Any]]) -> Any:
        """Return what all ranks' passes have observed, with a column for each scored token."""
        own = [(rows, values.cpu().numpy()[:, : len(rows)]) for rows, values in seen]
        joined = np.zeros((len(own[0][1]), batch.lengths.sum()), np.float32)
        for parts in self.gather(own)[:: self._layout.tensor]:
            for rows, values in parts:
                joined[:, rows] = values
        return joined

    def _loss(self, model: Decoder, batch: Batch) -> Batch:
        if "columns" not in batch:  # A batch of plain text, in an evaluation.
            return super()._loss(model, batch)
        columns = {name: model.placed(values) for name, values in batch["columns"].items()}
        ids = model.targets(batch)[:, None]
        if CANDIDATES in columns:
            ids = torch.cat([ids, columns[CANDIDATES].long()], 1)
        look_up = functools.partial(
            _look_up, temperature=self.procedure.temperature, with_entropy=bool(columns)
        )
        log_probs, entropies, aux = model.from_logits(look_up, batch, ids, with_aux=bool(columns))
        if not columns:
            return {"observed": log_probs.T}
        outputs = {"observed": torch.stack([log_probs[:, 0].detach(), entropies])}
        sample_mean = functools.partial(_sample_mean, model, batch["lengths"])
        candidates = log_probs[:, 1:] if CANDIDATES in columns else None
        losses = self.procedure.token_losses(
            Predictions(log_probs[:, 0], candidates, columns, sample_mean, TORCH_OPS)
        )
        outputs["loss"] = (losses * columns[WEIGHTS]).sum()
        if aux is not None:
            outputs["aux_loss"] = aux * columns[WEIGHTS].sum()
            outputs["loss"] = outputs["loss"] + model.aux_weight * outputs["aux_loss"]
        return outputs


def _look_up(logits: Any, ids: Any, temperature: float, with_entropy: bool) -> tuple[Any, Any]:
    """Return the log-probabilities of some ids in each row of logits, and any rows' entropies."""
    log_probs = (logits if temperature == 1 else logits / temperature).log_softmax(1)
    with torch.no_grad():
        rows = log_probs if with_entropy else log_probs[:0]
        entropies = -rows.exp().mul_(rows).nansum(1)
    return log_probs.gather(1, ids), entropies


def _sample_mean(model: Decoder, lengths: Any, values: Any) -> Any:
    owners = model.placed(torch.arange(len(lengths)).repeat_interleave(lengths))
    sums = values.new_zeros(len(lengths)).index_add(0, owners, values)
    return (sums / model.placed(lengths)).index_select(0, owners)
