"""DPO of a model of transformers. A batch has two rows for each pair, the chosen first."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.rows import PADDING_SEGMENT, row_at, spread_rows
from pinfold.engines import references
from pinfold.engines.terms import TERM, PairOutputs
from pinfold.engines.torch import devices
from pinfold.engines.torch.batches import Batch, one_a_row
from pinfold.engines.torch.decoder import Decoder
from pinfold.engines.torch.language import Gathered, LanguageEngine
from pinfold.engines.torch.spreading import spread
from pinfold.engines.torch.storage import checkpoint_errors
from pinfold.objectives.preference.metrics import dpo_metrics, pair_metrics
from pinfold.objectives.preference.spec import Dpo
from pinfold.store.outages import patient_s3fs
from pinfold.store.runs import NodeFolder


class DpoEngine(LanguageEngine):
    @property
    def _dpo(self) -> Dpo:
        return cast(Dpo, self._run.dpo)

    def _step_metrics(
        self, read: Callable[[], dict[str, float]], speed: dict[str, float]
    ) -> dict[str, float]:
        metrics = read() | speed
        return {"tokens": round(metrics.pop("train/tokens") * self._run.train.batch_size)} | metrics

    def evaluate(self, data: Prepared) -> dict[str, float]:
        if not (pairs := data.questions.get("validation")):
            return super().evaluate(data)
        rows = spread_rows(pairs.rows, self._run.train.eval_rows)
        reference = self._reference(data, "validation", rows)
        policy = np.array([found for _, found in self._score(self.model, pairs, rows)])
        with torch.no_grad():
            sides = (
                torch.tensor(one, dtype=torch.float32, device=self._device)
                for one in (policy, reference)
            )
            _, terms = self._pair_losses(self.model, *sides)
        own = {
            f"eval/{name}": float(torch.as_tensor(one).float().mean())
            for name, one in terms.items()
        }
        return dpo_metrics("eval", policy, reference, self._run) | own | super().evaluate(data)

    def _microbatches(self, data: Prepared, steps: Iterable[int]) -> Iterator[Batch]:
        run, pairs = self._run, data.questions["train"]
        is_live = references.is_live(run, pairs.rows)
        # A benchmark times the steps of a run that has its reference, and any values will do.
        known = np.zeros((pairs.rows, 2), np.float32)
        if not (is_live or run.benchmark):
            known = self._reference(data, "train", range(pairs.rows))
        for start in itertools.chain.from_iterable(map(self._batches.places, steps)):
            places = range(start, start + self._batches.microbatch)
            numbers = [row_at(pairs.rows, run.data.seed or 0, place) for place in places]
            batch = one_a_row([option for pair in pairs.read(numbers) for option in pair.options])
            found = self._log_probs(self._reference_model, batch) if is_live else known[numbers]
            yield batch | {"reference": torch.tensor(found).flatten()}

    def _pieces(self, batch: Batch) -> list[Batch]:
        return [batch] if "reference" in batch else super()._pieces(batch)

    def _weight(self, batch: Batch) -> float:
        return len(batch["reference"]) / 2

    def _resume_training(self, model: Any) -> None:
        """The model's own dropout stays off, or it would differ from its reference at once."""
        model.train()
        for name, module in model.inner.named_modules():
            module.training = ".lora_dropout" in name

    def _loss(self, model: Decoder, batch: Batch) -> Batch:
        if "reference" not in batch:  # One of data.texts.
            return super()._loss(model, batch)
        found, aux = model.log_probs(batch, with_aux=True)
        policy, reference = found.view(-1, 2), model.placed(batch["reference"]).view(-1, 2)
        losses, terms = self._pair_losses(model, policy, reference)
        terms |= {"aux_loss": aux} if aux is not None else {}
        losses = losses + terms.get(TERM, 0) + model.aux_weight * terms.get("aux_loss", 0)
        sides = policy.detach().double(), reference.double()
        each = pair_metrics(*sides, self._run, torch.nn.functional.softplus) | terms
        sums = {name: (one * torch.ones_like(losses)).sum() for name, one in each.items()}
        return sums | {"loss": losses.sum(), "tokens": (batch["segments"] != PADDING_SEGMENT).sum()}

    def _pair_losses(self, model: Decoder, policy: Any, reference: Any) -> tuple[Any, Batch]:
        """With the experiment's own terms."""
        gain = (policy[:, 0] - policy[:, 1]) - (reference[:, 0] - reference[:, 1])
        losses = -torch.nn.functional.logsigmoid(self._dpo.beta * gain)
        return losses, self._terms(PairOutputs.of(policy, reference, losses, Gathered(model.inner)))

    def _reference(self, data: Prepared, split: str, rows: Sequence[int]) -> Any:
        run = self._run

        def compute() -> Any:
            scored = self._score(self._reference_model, data.questions[split], rows)
            return np.array([found for _, found in scored], np.float32)

        if run.execution.live_reference:
            return compute()
        if split not in self._looked_up:
            key = references.reference_key(run, data, split, rows) | self.describe()
            key["hardware"] = key["hardware"] | {"peak_flops": None}
            self._looked_up[split] = references.cached_log_probs(
                key, len(rows), compute, self._rank_info.rank, devices.from_first_rank
            )
            vars(self).pop("_reference_model", None)  # A whole model's memory.
        return self._looked_up[split]

    @functools.cached_property
    def _looked_up(self) -> dict[str, Any]:
        return {}

    @functools.cached_property
    def _reference_model(self) -> Decoder:
        """The policy before its first step."""
        run, init = self._run, self._run.train.init
        model: Decoder = self._seeded_model(self._dpo.reference or run.model.weights)
        spread(model.requires_grad_(False), run, self._device, self._ranks)
        if init and init.load == "weights" and not self._dpo.reference:
            shelf = NodeFolder.open(init.run).checkpoints
            with shelf.loading(init.step or 0) as source, checkpoint_errors(), patient_s3fs(source):
                dcp.load({"model": self._weights(model)}, checkpoint_id=source)
        return model
