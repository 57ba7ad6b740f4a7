"""Next-token training, through Levanter's loader and step."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, cast

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from levanter.layers.attention import AttentionMask
from levanter.metrics import Metric, ReductionType, unwrap_metrics
from levanter.models.lm_model import LmExample, split_activations
from levanter.trainer import WrappedLossFunction

from pinfold.data.batching.prepare import Prepared
from pinfold.engines.engine import Pending
from pinfold.engines.levanter import optimizer
from pinfold.engines.levanter.accumulation import reduced_once
from pinfold.engines.levanter.arrays import compiled, placed_shapes
from pinfold.engines.levanter.base import LevanterEngine
from pinfold.engines.levanter.examples import TrainingExamples, ValidationExamples
from pinfold.engines.levanter.losses import JAX_OPS, next_token_loss
from pinfold.engines.levanter.projections import for_training
from pinfold.objectives.arrays import Tokens
from pinfold.objectives.base import TokenObjective, objective_of
from pinfold.objectives.terms import TERM, TokenOutputs


class LanguageEngine(LevanterEngine):
    """The engine that trains on packed rows, with a loss for each token."""

    @functools.cached_property
    def _objective(self) -> TokenObjective:
        return cast(TokenObjective, objective_of(self._run))

    def updates(self, data: Prepared) -> Iterator[Mapping[str, float]]:
        loader = self.trainer.data_loader(TrainingExamples(self._run, data.packed, self._pad_id))
        step = self.programs.carrying("step", self._compiled_step(self.state))
        for number, batch in enumerate(loader.iter_from_step(self.step), self.step + 1):
            state = optimizer.with_lr(self.state, self._run, number)
            # Counted from 0, as in Levanter's own traces.
            with jax.profiler.StepTraceAnnotation("train", step_num=number - 1):
                self.state, outputs = step(state, self._frozen, batch)
            yield Pending(functools.partial(self._metrics, number, *outputs))

    def _metrics(self, step: int, losses: dict[str, Any], outcome: Any) -> dict[str, float]:
        metrics = {f"train/{name}": float(value) for name, value in losses.items()}
        return metrics | optimizer.metrics(self._run, step, outcome)

    def _compiled_step(self, like: Any) -> Any:
        """Compile Levanter's step, without its wrapper that works out every sharding per call."""
        trainer = self.trainer

        def step(state: Any, frozen: Any, batch: LmExample) -> tuple[Any, Any]:
            loss_of = WrappedLossFunction(
                functools.partial(self._loss, frozen), trainer.mp, trainer.compute_axis_mapping
            )
            with hax.axis_mapping(trainer.parameter_axis_mapping):
                key, next_key = jax.random.split(state.training_key)
                if self._run.execution.reduce_once:
                    outputs = reduced_once(trainer, self._loss, frozen, state.model, batch, key)
                else:
                    outputs = trainer._compute_gradients_microbatched(
                        loss_of, state.model, batch, key=key
                    )
                loss, gradient, metrics = outputs
                state, _ = state.take_step(
                    gradient,
                    obj_fun=lambda trained: loss_of(trained, batch, key=key)[0],
                    loss=loss,
                    key=next_key,
                )
                state = hax.shard(state, trainer.parameter_axis_mapping)
            losses = {"loss": loss, **unwrap_metrics(metrics)}
            return state, (losses, optimizer.outcome(state.opt_state))

        return jax.jit(
            step,
            donate_argnums=0,
            out_shardings=(jax.tree.map(lambda leaf: leaf.sharding, like), None),
        )

    def _loss(self, frozen: Any, trained: Any, example: LmExample, *, key: Any) -> Any:
        model = self._models.joined(trained, self.trainer.mp.cast_to_compute(frozen), True)
        model = for_training(model, self._run)
        if not self._run.loss:
            if self._objective.has_own_loss:
                return self._own_loss(model, example, key)
            return next_token_loss(self._run, model, example, key=key)
        loss, sums = self._with_terms(model, trained, example, key)
        rows = example.tokens.axis_size("batch")
        means = {
            n: Metric.from_value(total / rows, ReductionType.MEAN) for n, total in sums.items()
        }
        return (loss + sums.get(TERM, 0)) / rows, means

    def _own_loss(self, model: Any, example: LmExample, key: Any) -> jax.Array:
        """Return the loss of an objective that changes each token's loss after the fused kernel."""
        rows, weights = ("batch", "position"), example.loss_weight
        unweighted = dataclasses.replace(example, loss_weight=(weights > 0).astype(weights.dtype))
        losses = model.compute_next_token_loss(
            unweighted, key=key, reduction=None, logsumexp_weight=self._run.train.z_loss
        )
        losses, weights = (array.rearrange(rows).array.ravel() for array in (losses, weights))
        targets = jnp.roll(example.tokens.rearrange(rows).array, -1, 1).ravel()
        changed = self._token_losses(losses, targets, weights)
        total = jnp.sum(jnp.where(weights > 0, changed, 0) * weights)
        return jnp.divide(total, example.tokens.axis_size("batch"))

    def _token_losses(self, losses: Any, targets: Any, weights: Any) -> Any:
        if not self._objective.has_own_loss:
            return losses
        # A token that does not count must not send an infinite gradient through its zero weight.
        return self._objective.checked_losses(
            Tokens(jnp.where(weights > 0, losses, 1), targets, JAX_OPS)
        )

    def _with_terms(
        self, model: Any, trained: Any, example: LmExample, key: Any
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Return the weighted sums of the loss and of each term, from all the logits at once."""
        rows = ("batch", "position")
        hidden, aux_loss = split_activations(
            model.activations(example.tokens, example.attn_mask, key=key)
        )
        logits = jnp.einsum(
            "bte,ve->btv",
            hidden.rearrange((*rows, "embed")).array,
            model.get_lm_head().rearrange(("vocab", "embed")).array,
            preferred_element_type=jnp.float32,
        ).reshape(-1, model.Vocab.size)
        targets = jnp.roll(example.tokens.rearrange(rows).array, -1, 1).ravel()
        weights = example.loss_weight.rearrange(rows).array.ravel()
        total = jax.nn.logsumexp(logits, -1)
        losses = total - jnp.take_along_axis(logits, targets[:, None], -1)[:, 0]
        terms = self._objective.terms(
            TokenOutputs(logits, targets, losses, weights, self._models.named(trained))
        )

        def weighted(values: Any) -> jax.Array:
            return jnp.sum(jnp.where(weights > 0, values, 0) * weights)

        losses = self._token_losses(
            losses + (self._run.train.z_loss or 0) * total**2, targets, weights
        )
        loss = weighted(losses + getattr(aux_loss, "array", aux_loss))
        return loss, {name: weighted(values) for name, values in terms.items()}

    def _validate(self, data: Prepared) -> dict[str, float]:
        rows = data.packed["validation"]
        metrics, sums = self._text_losses("eval", rows), collections.defaultdict[str, float](float)
        if not self._run.loss:
            return metrics
        examples, weight = ValidationExamples(self._run, rows, self._pad_id), 0.0
        for batch in self.trainer.data_loader(examples, self.trainer.EvalBatch):
            count, terms = self._validation_terms(self.state.model, self._frozen, batch)
            weight += float(count)
            for name, value in terms.items():
                sums[name] += float(value)
        return metrics | {f"eval/{name}": total / (weight or 1) for name, total in sums.items()}

    @functools.cached_property
    def _validation_terms(self) -> Any:
        def sums(trained: Any, frozen: Any, example: LmExample) -> tuple[Any, Any]:
            trained, frozen = self.trainer.mp.cast_to_compute((trained, frozen))
            _, terms = self._with_terms(
                self._models.joined(trained, frozen), trained, example, None
            )
            return example.loss_weight.array.sum(), terms

        return compiled(sums, self.trainer.compute_axis_mapping)

    def _lowered_step(self) -> Any:
        trainer = self.trainer
        rows = (trainer.TrainBatch, hax.Axis("position", self._run.train.seq_len))

        def blank_batch() -> LmExample:
            ids = hax.zeros(rows, jnp.int32)
            mask = AttentionMask.causal().with_segment_ids(ids)
            return LmExample(tokens=ids, loss_weight=hax.zeros(rows), attn_mask=mask)

        state, frozen = self._placed_shapes()
        batch = placed_shapes(eqx.filter_eval_shape(blank_batch), trainer.compute_axis_mapping)
        return self._compiled_step(state).lower(state, frozen, batch)
