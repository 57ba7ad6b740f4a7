"""Next-token training of a model of transformers."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch.distributed.tensor import Partial, Replicate

from pinfold.data.batching.prepare import Prepared
from pinfold.data.tokens.questions import Question, Questions
from pinfold.engines.choices import task_metrics
from pinfold.engines.torch import families
from pinfold.engines.torch.batches import Batch, one_a_row, unpacked
from pinfold.engines.torch.decoder import Decoder, OnHost
from pinfold.engines.torch.devices import from_first_rank, gathered, largest, summed
from pinfold.engines.torch.engine import TorchEngine, lazily
from pinfold.engines.torch.filling import allocate, fill, streaming
from pinfold.engines.torch.first_weights import first_weights
from pinfold.engines.torch.foreign import ForeignFamily
from pinfold.engines.torch.losses import TORCH_OPS, token_losses
from pinfold.engines.torch.optimizer import Trained
from pinfold.engines.torch.packing import why_not_packed
from pinfold.engines.torch.roles import parameters_of
from pinfold.engines.torch.tensor_parallel import average_whole_gradients, check_gradients_agree
from pinfold.machine import installed_versions
from pinfold.objectives.arrays import Tokens
from pinfold.objectives.base import objective_of
from pinfold.objectives.terms import TERM, TokenOutputs
from pinfold.preflight.kernels import loss_kernel
from pinfold.preflight.memory import fused_tokens
from pinfold.spec.errors import InputError, warn_once
from pinfold.spec.paths import has_revision
from pinfold.store.cache import remembered
from pinfold.store.records import EngineSetup

_CHUNK_QUESTIONS = 256


class Gathered(Mapping[str, Any]):
    """A model's trained parameters, each gathered from its shards when it is asked for."""

    def __init__(self, model: Any) -> None:
        named = model.named_parameters()
        self._named = {
            families.plain_name(name): tensor for name, tensor in named if tensor.requires_grad
        }

    def __getitem__(self, name: str) -> Any:
        tensor = self._named[name]
        if not hasattr(tensor, "full_tensor"):
            return tensor.float()
        # Average its gradient over the ranks, as FSDP does with the other gradients.
        axes = tensor.device_mesh.mesh_dim_names
        placements = [Replicate() if axis == "tensor" else Partial("avg") for axis in axes]
        return tensor.full_tensor(grad_placements=placements).float()

    def __iter__(self) -> Iterator[str]:
        return iter(self._named)

    def __len__(self) -> int:
        return len(self._named)


class LanguageEngine(TorchEngine):
    _has_checked_split = False

    def describe(self) -> EngineSetup:
        return {
            **super().describe(),
            "attention": "packed" if self.model.is_packed else "unpacked",
            "loss_kernel": self._loss_kernel,
        }

    def evaluate(self, data: Prepared) -> dict[str, float]:
        score = functools.partial(self._score, self.model)
        # The experiment's own metrics are for the validation data.
        metrics = super().evaluate(data).items()
        kept = {n: value for n, value in metrics if n.count("/") == 1 or n.endswith("/loss")}
        return kept | task_metrics(data, self._run.train.eval_rows, score)

    def hugging_face_weights(self) -> Mapping[str, Any]:
        inner = self.model.inner
        parameters = dict(inner.named_parameters(remove_duplicate=False))
        tied = parameters.keys() - dict(inner.named_parameters()).keys()
        kept = ((name, tensor) for name, tensor in inner.state_dict().items() if name not in tied)
        return lazily({families.plain_name(name): tensor for name, tensor in kept})

    @property
    def foreign(self) -> ForeignFamily | None:
        model = self._run.model
        return ForeignFamily(model, self._run.train.seq_len) if model.is_foreign else None

    def _build(self) -> Decoder:
        run = self._run
        inner = families.empty_model(run.model, run.train.seq_len, run.adapter)
        return Decoder(inner, self._device, self._loss)

    def _place(self, model: Decoder, weights: str | None) -> None:
        make = first_weights(self._run, weights)
        allocate(model, self._device)
        fill(model.inner, make, self._rank_info.rank, self._ranks)
        self._choose_attention(model, weights)
        self._choose_loss(model)
        self._resume_training(model)

    def _in_float32(self, model: Decoder) -> Decoder:
        """Return a plain twin of a model, which gathers each of its weights as it uses it."""
        tensors = dict(model.inner.named_parameters())
        tensors |= model.inner.named_buffers(remove_duplicate=False)
        twin = self._build()
        streaming(twin.inner, lambda name: gathered(tensors[name]), self._device)
        if model.is_packed:
            twin.use_packed_attention()
        twin.eval()
        return twin

    def _choose_attention(self, model: Decoder, weights: str | None) -> None:
        """Switch to packed attention if that is proved right, now or by an earlier run.

        A failure is not remembered, since a proof may also fail for want of memory.
        """
        key = self._proof_key(weights)
        # All ranks take part in a proof, and each node has a cache of its own.
        if not from_first_rank(bool(key and remembered(key, str))):
            if why := why_not_packed(self._in_float32(model), self._run.train.seq_len):
                warn_once(
                    f"This {self._run.model.architecture} cannot keep packed documents apart: "
                    f"{why}. It takes one document a row, which is slower. "
                    "The batches are the same."
                )
                return
            if key:
                remembered(key, lambda: "proved")
        model.use_packed_attention()

    def _proof_key(self, weights: str | None) -> object:
        """Return all that the proof of packing depends on, or None if some of it has no name."""
        run, code = self._run, self._rank_info.code
        if not code or (weights and not has_revision(weights)):
            return None
        model = [repr(run.model), weights, repr(run.adapter), run.train.seed, run.train.seq_len]
        return ["packing", code, installed_versions(), *model]

    def _choose_loss(self, model: Decoder) -> None:
        run = self._run
        self._loss_kernel = loss_kernel(run, "gpu" if self._device.type == "cuda" else "cpu")
        if self._loss_kernel == "plain":
            return
        if self._in_float32(model).has_plain_head():
            model.fuse_loss(fused_tokens(run), run.execution.compile)
            return
        why = f"This {run.model.architecture} changes its logits after its head"
        if run.execution.loss_kernel == "fused":
            raise InputError(f"{why}, so its loss cannot be fused. Unset execution.loss_kernel.")
        warn_once(f"{why}, so its loss holds all of them, which `plan` does not count.")
        self._loss_kernel = "plain"

    def _placed(self, batch: Batch) -> Any:
        return OnHost(batch)

    def _logits(self, row: Any, places: Any) -> Any:
        return self._in_float32(self.model).logits(row, places)[0]

    def _gradients(self, step: int, parts: list[Batch], weight: float) -> dict[str, Any]:
        sums = super()._gradients(step, parts, weight)
        self._join_split_gradients()
        return sums

    def _join_split_gradients(self) -> None:
        if self._layout.tensor > 1:
            if not self._has_checked_split:
                check_gradients_agree(self.model.inner, self._layout.tensor_mesh)
                self._has_checked_split = True
            average_whole_gradients(self.model.inner, self._layout.tensor_mesh)

    def _trainable(self) -> dict[str, Trained]:
        inner, trained = self.model.inner, {}
        described, transposed = parameters_of(inner), families.transposed_in(inner)
        for name, tensor in inner.named_parameters():
            role, plain = described[name].role, families.plain_name(name)
            if tensor.requires_grad:
                decays = tensor.ndim > 1 and role != "embedding" and not name.endswith("bias")
                trained[plain] = Trained(tensor, role, decays, plain in transposed)
        return trained

    def _pieces(self, batch: Batch) -> list[Batch]:
        if self.model.is_packed:
            return [batch]
        pieces = unpacked(batch)
        spare = range(largest(len(pieces)) - len(pieces))
        return pieces + [pieces[-1] | {"weights": 0 * pieces[-1]["weights"]} for _ in spare]

    @functools.cached_property
    def _objective(self) -> Any:
        return objective_of(self._run)

    def _loss(self, model: Decoder, batch: Batch) -> Batch:
        """Return the weighted sums of the loss and of its terms.

        In evaluation, `loss` is the plain cross-entropy, so that runs can be compared.
        """
        weights, terms = model.placed(batch["weights"][batch["weights"] > 0]), {}
        if self._run.needs_all_logits:
            logits, targets, aux = model.predict(batch, with_aux=model.training)
            losses, totals = token_losses(logits, targets)
            terms = self._objective.terms(
                TokenOutputs(logits, targets, losses, weights, Gathered(model.inner))
            )
        else:
            losses, totals, aux = model.losses(batch, with_aux=model.training)
        if model.training:
            if z_loss := self._run.train.z_loss:
                losses = losses + z_loss * totals.square()
            losses = self._objective.checked_losses(Tokens(losses, model.targets(batch), TORCH_OPS))
            terms |= {"aux_loss": aux} if aux is not None else {}
            losses = losses + terms.get(TERM, 0) + model.aux_weight * terms.get("aux_loss", 0)
        return {
            name: (values * weights).sum() for name, values in {"loss": losses, **terms}.items()
        }

    def _score(
        self, model: Decoder, questions: Questions, rows: Sequence[int]
    ) -> Iterator[tuple[Question, Any]]:
        """Yield each question with its options' log-probabilities, on every rank.

        The ranks take turns at the options, and then share their results.
        """
        size, layout = 2 * self._batches.microbatch, self._layout
        first = layout.row_group * size
        for numbers in itertools.batched(rows, _CHUNK_QUESTIONS):
            chunk = questions.read(numbers)
            options = [option for question in chunk for option in question.options]
            log_probs = np.zeros(len(options))
            for start in range(first, len(options) + first, size * layout.row_groups):
                share = options[start : start + size]
                # Every rank must call a sharded model equally often.
                scores = self._log_probs(model, one_a_row(share or options[:1]))
                log_probs[start : start + size] = scores[: len(share)]
            ends = np.cumsum([len(question.options) for question in chunk])
            shared = np.array(summed(log_probs.tolist())) / layout.tensor
            yield from zip(chunk, np.split(shared, ends), strict=False)

    def _log_probs(self, model: Decoder, batch: Batch) -> Any:
        with self._evaluating(model), self._precision():
            return model.scores(self._placed(batch)).cpu().numpy()
