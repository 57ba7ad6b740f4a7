"""Training on groups of replies that are each scored as a whole, with Levanter's models.

Levanter's own loop for pairs pads every transcript to full length, and runs the reference beside
each. Here a step takes as many passes as its tokens need, and the reference is looked up.
"""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all
from levanter.trainer import Trainer

from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.rows import batch_rows, spread_rows
from pinfold.data.batching.trees import Tree
from pinfold.data.tokens.questions import Questions
from pinfold.engines.engine import Pending
from pinfold.engines.levanter import devices
from pinfold.engines.levanter.arrays import whole
from pinfold.engines.levanter.base import LevanterEngine
from pinfold.engines.levanter.losses import JAX_OPS
from pinfold.engines.levanter.models import Models
from pinfold.engines.levanter.projections import for_training
from pinfold.engines.references import ReferenceScores
from pinfold.engines.sequence_metrics import mean_metrics, reply_lengths
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.arrays import Sequences
from pinfold.objectives.base import SequenceObjective, objective_of
from pinfold.objectives.terms import TERM


class SequenceEngine(LevanterEngine):
    def __init__(self, run: Run, trainer: Trainer, kernel: str, models: Models) -> None:
        super().__init__(run, trainer, kernel, models)
        self._objective = cast(SequenceObjective, objective_of(run))
        self._group_size = run.objective_settings.replies_per_example
        self._layout = dataclasses.replace(
            self._scorer.layout, row_questions=trainer.config.per_device_parallelism
        )
        add = self._sharded(self._add_gradient, donate_args=(True,))
        self._accumulate = self.programs.carrying("sequence_gradient", add)
        self._compiled_losses = jax.jit(self._losses_and_terms)
        self._references = ReferenceScores(
            run,
            score=lambda examples, rows: self._score(self._reference_model, examples, rows),
            release=lambda: vars(self).pop("_reference_model", None),
            rounding=self._rounding,
            rank=jax.process_index(),
            from_first_rank=_from_first_rank,
        )

    def updates(self, data: Prepared) -> Iterator[Mapping[str, float]]:
        run, examples = self._run, data.questions["train"]
        size, steps, seed = run.train.batch_size, run.train.total_steps, run.data.seed or 0
        reference_scores = self._references.for_training(data)
        batches = (examples.read(batch_rows(examples.rows, size, seed, n)) for n in range(steps))
        pad = self._scorer.sizer(part for batch in batches for part in self._layout.passes(batch))
        for step in range(self.step, steps):
            numbers = batch_rows(examples.rows, size, seed, step)
            batch = examples.read(numbers)
            lengths = reply_lengths(batch)
            gradient, loss, passes = self._zeros(self.state.model), jnp.zeros(()), []
            for number, part in enumerate(self._layout.passes(batch)):
                rows, members = pad(part), self._slots(part.members)
                reference = (
                    None
                    if reference_scores is None
                    else reference_scores[np.array(numbers)[members]]
                )
                if reference_scores is None and run.objective_settings.has_reference:
                    replies = self._group_size * members.shape[1]
                    reference = self._scorer.on_devices(self._reference_model, rows, replies)
                inputs = (rows, reference, lengths[members], members >= 0, self._key(step, number))
                gradient, share, scores = self._accumulate(
                    gradient, self.state.model, self._frozen, *inputs
                )
                loss += share
                passes.append((members, *scores))
            tokens = sum(len(option.tokens) for example in batch for option in example.options)
            read_update = self._apply(step + 1, gradient, loss)
            read = functools.partial(self._step_metrics, tokens, loss, lengths, passes, read_update)
            yield Pending(read)

    def _step_metrics(
        self,
        tokens: int,
        loss: jax.Array,
        lengths: Any,
        passes: list[Any],
        read_update: Callable[[], dict[str, float]],
    ) -> dict[str, float]:
        size, has_reference = len(lengths), self._run.objective_settings.has_reference
        # The last row takes what was computed for padding.
        policy, reference = np.zeros((2, size + 1, self._group_size), np.float32)
        terms = collections.defaultdict[str, float](float)
        for members, of_policy, of_reference, shares in passes:
            policy[members], reference[members] = of_policy, of_reference if has_reference else 0
            for name, share in shares.items():
                terms[f"train/{name}"] += float(share)
        scores = (policy[:size], reference[:size] if has_reference else None, lengths)
        metrics = mean_metrics(self._objective, "train", *scores)
        if "train/loss" in metrics:
            metrics["train/loss"] += terms.get(f"train/{TERM}", 0)
        return {"tokens": tokens, "train/loss": float(loss)} | metrics | terms | read_update()

    def _validate(self, data: Prepared) -> dict[str, float]:
        examples = data.questions["validation"]
        rows = spread_rows(examples.rows, self._run.train.eval_rows)
        reference = self._references.of(data, "validation", rows)
        scored = [
            (log_probs, reply_lengths([example])[0])
            for example, log_probs in self._scorer.score(self.model, examples, rows)
        ]
        policy, lengths = map(np.array, zip(*scored, strict=True))
        metrics = mean_metrics(self._objective, "eval", policy, reference, lengths)
        if "eval/loss" in metrics and not self._run.loss:
            return metrics
        losses, terms = self._compiled_losses(self.state.model, policy, reference, lengths)
        values = {"loss": losses, **terms}
        return {f"eval/{name}": float(np.mean(whole(values[name]))) for name in values} | metrics

    def _lowered_step(self) -> Any:
        """Lower the step at the largest row that one example can need."""
        tokens = self._scorer.row_length(self._group_size * self._run.train.seq_len)
        state, frozen = self._placed_shapes()
        rows = Tree(*[np.zeros((self._layout.devices, tokens), np.int32)] * len(Tree._fields))
        is_real = self._slots([[]] * self._layout.devices) < 0

        def step(gradient: Any, state: Any, frozen: Any, rows: Tree) -> Any:
            lengths = jnp.ones((*is_real.shape, self._group_size))
            reference = 0 * lengths if self._run.objective_settings.has_reference else None
            inputs = (rows, reference, lengths, is_real, self._key(0, 0))
            gradient, *_ = self._add_gradient(gradient, state.model, frozen, *inputs)
            return hax.shard(gradient, self.trainer.parameter_axis_mapping)

        return jax.jit(step, donate_argnums=0, keep_unused=True).lower(
            state.model, state, frozen, rows
        )

    def _add_gradient(
        self,
        total: Any,
        trained: Any,
        frozen: Any,
        rows: Tree,
        reference: Any,
        lengths: Any,
        is_real: Any,
        key: Any,
    ) -> tuple[Any, jax.Array, Any]:
        """Add one pass's gradient, weighting each example by the size of the whole batch."""
        reference = None if reference is None else reference.reshape(lengths.shape)

        def by_example(values: Any) -> Any:
            return None if values is None else values.reshape(-1, self._group_size)

        def share(per_example: Any) -> jax.Array:
            return jnp.where(is_real.ravel(), per_example, 0).sum() / self._run.train.batch_size

        def loss(trained: Any) -> tuple[jax.Array, Any]:
            model = for_training(self._models.joined(trained, frozen, is_training=True), self._run)
            replies = self._group_size * is_real.shape[1]
            policy = self._scorer.log_probs(model, rows, replies, key).reshape(lengths.shape)
            scores = map(by_example, (policy, reference, lengths))
            losses, terms = self._losses_and_terms(trained, *scores)
            shares = {name: share(values) for name, values in terms.items()}
            return share(losses + terms.get(TERM, 0)), (policy, reference, shares)

        with hax.axis_mapping(self.trainer.compute_axis_mapping):
            (value, scores), gradient = jax.value_and_grad(loss, has_aux=True)(trained)
        # The scores are copied to every host, so that reading them takes no collective.
        scores = jax.lax.with_sharding_constraint(scores, jax.P())
        return jax.tree.map(jnp.add, total, gradient), value, scores

    def _losses_and_terms(
        self, trained: Any, policy: Any, reference: Any, lengths: Any
    ) -> tuple[Any, dict[str, Any]]:
        sequences = Sequences(policy, reference, lengths, self._models.named(trained), JAX_OPS)
        return self._objective.sequence_losses(sequences)

    def _score(self, model: Any, examples: Questions, rows: Sequence[int]) -> Any:
        return np.array([log_probs for _, log_probs in self._scorer.score(model, examples, rows)])

    def _rounding(self) -> dict[str, object]:
        return {
            "attention": self._kernel,
            "mesh": [*self.trainer.device_mesh.shape.values(), jax.process_count()],
            "devices": [devices.identity(), os.environ.get("XLA_FLAGS")],
        }

    def _slots(self, members: Sequence[Sequence[int]]) -> Any:
        """Return, for each place in each row, the number of its example in the batch, or -1."""
        return np.array(
            [[*row, *[-1] * (self._layout.row_questions - len(row))] for row in members]
        )


def _from_first_rank(value: Any) -> Any:
    return broadcast_one_to_all(value) if jax.process_count() > 1 else value
