"""DPO on Levanter's models, adapters, loss and optimizer.

Its `train_dpo` pads both transcripts of every pair to full length, and runs the reference beside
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
from levanter.dpo import dpo_loss_from_logps
from levanter.trainer import Trainer

from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.rows import batch_rows, spread_rows
from pinfold.data.batching.trees import Tree
from pinfold.data.tokens.questions import Questions
from pinfold.engines import references
from pinfold.engines.engine import Pending
from pinfold.engines.levanter import devices
from pinfold.engines.levanter.arrays import whole
from pinfold.engines.levanter.base import LevanterEngine
from pinfold.engines.levanter.models import Models
from pinfold.engines.levanter.projections import for_training
from pinfold.engines.terms import TERM, PairOutputs
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.preference.metrics import dpo_metrics
from pinfold.objectives.preference.spec import Dpo
from pinfold.store.runs import NodeFolder


class DpoEngine(LevanterEngine):
    def __init__(self, run: Run, trainer: Trainer, kernel: str, models: Models) -> None:
        super().__init__(run, trainer, kernel, models)
        self._dpo = cast(Dpo, run.dpo)
        self._layout = dataclasses.replace(
            self._scorer.layout, row_questions=trainer.config.per_device_parallelism
        )
        add = self._sharded(self._add_gradient, donate_args=(True,))
        self._accumulate = self.programs.carrying("dpo_gradient", add)
        self._own_metrics = jax.jit(lambda *given: self._pair_losses(*given)[1])
        self._looked_up: dict[str, Any] = {}

    def updates(self, data: Prepared) -> Iterator[Mapping[str, float]]:
        run, pairs = self._run, data.questions["train"]
        size, steps, seed = run.train.batch_size, run.train.total_steps, run.data.seed or 0
        is_live = references.is_live(run, pairs.rows)
        # A benchmark times the steps of a run that has its reference, and any values will do.
        known = np.zeros((pairs.rows, 2), np.float32)
        if not (is_live or run.benchmark):
            known = self._reference(data, "train", range(pairs.rows))
        batches = (pairs.read(batch_rows(pairs.rows, size, seed, step)) for step in range(steps))
        pad = self._scorer.sizer(one for batch in batches for one in self._layout.passes(batch))
        for step in range(self.step, steps):
            numbers = batch_rows(pairs.rows, size, seed, step)
            batch = pairs.read(numbers)
            gradient, loss, passes = self._zeros(self.state.model), jnp.zeros(()), []
            for number, one in enumerate(self._layout.passes(batch)):
                rows, members = pad(one), self._slots(one.members)
                if is_live:
                    reference = self._scorer.on_devices(
                        self._reference_model, rows, 2 * members.shape[1]
                    )
                else:
                    reference = known[np.array(numbers)[members]]
                given = (rows, reference, members >= 0, self._key(step, number))
                gradient, part, found = self._accumulate(
                    gradient, self.state.model, self._frozen, *given
                )
                loss += part
                passes.append((members, *found))
            tokens = sum(len(option.tokens) for pair in batch for option in pair.options)
            of_update = self._apply(step + 1, gradient, loss)
            yield Pending(functools.partial(self._step_metrics, tokens, passes, of_update))

    def _step_metrics(
        self, tokens: int, passes: list[Any], of_update: Callable[[], dict[str, float]]
    ) -> dict[str, float]:
        size = self._run.train.batch_size
        policy, reference = np.zeros((2, size + 1, 2), np.float32)  # The last is for padding.
        terms = collections.defaultdict[str, float](float)
        for members, ours, theirs, shares in passes:
            policy[members], reference[members] = ours, theirs
            for name, share in shares.items():
                terms[f"train/{name}"] += float(share)
        metrics = dpo_metrics("train", policy[:size], reference[:size], self._run) | terms
        metrics["train/loss"] += terms.get(f"train/{TERM}", 0)
        return {"tokens": tokens} | metrics | of_update()

    def _validate(self, data: Prepared) -> dict[str, float]:
        pairs = data.questions["validation"]
        rows = spread_rows(pairs.rows, self._run.train.eval_rows)
        reference = self._reference(data, "validation", rows)
        policy = self._score(self.model, pairs, rows)
        metrics = dpo_metrics("eval", policy, reference, self._run)
        found = self._own_metrics(self.state.model, policy, reference) if self._run.loss else {}
        return metrics | {f"eval/{name}": float(np.mean(whole(one))) for name, one in found.items()}

    def _lowered_step(self) -> Any:
        """At the largest row that a pair can need."""
        trainer, tokens = self.trainer, self._scorer.row_length(2 * self._run.train.seq_len)
        state, frozen = self._placed_shapes()
        rows = Tree(*[np.zeros((self._layout.devices, tokens), np.int32)] * len(Tree._fields))
        real = self._slots([[]] * self._layout.devices) >= 0

        def step(gradient: Any, state: Any, frozen: Any, rows: Tree) -> Any:
            reference = jnp.zeros((*real.shape, 2))
            given = (rows, reference, ~real, self._key(0, 0))
            gradient, *_ = self._add_gradient(gradient, state.model, frozen, *given)
            return hax.shard(gradient, trainer.parameter_axis_mapping)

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
        is_real: Any,
        key: Any,
    ) -> tuple[Any, jax.Array, Any]:
        """Every real pair counts as one of the whole batch, however the passes divide it."""
        reference = reference.reshape(*is_real.shape, 2)

        def share(each: Any) -> jax.Array:
            return jnp.where(is_real.ravel(), each, 0).sum() / self._run.train.batch_size

        def loss(trained: Any) -> tuple[jax.Array, Any]:
            model = for_training(self._models.joined(trained, frozen, is_training=True), self._run)
            found = self._scorer.log_probs(model, rows, 2 * is_real.shape[1], key)
            policy = found.reshape(reference.shape)
            each, terms = self._pair_losses(
                trained, policy.reshape(-1, 2), reference.reshape(-1, 2)
            )
            shares = {name: share(one) for name, one in terms.items()}
            return share(each + terms.get(TERM, 0)), (policy, reference, shares)

        with hax.axis_mapping(self.trainer.compute_axis_mapping):
            (value, found), gradient = jax.value_and_grad(loss, has_aux=True)(trained)
        # On every host, so that reading them takes no collective.
        found = jax.lax.with_sharding_constraint(found, jax.P())
        return jax.tree.map(jnp.add, total, gradient), value, found

    def _pair_losses(self, trained: Any, policy: Any, reference: Any) -> tuple[Any, dict[str, Any]]:
        """With the experiment's own terms."""
        each = jax.vmap(self._pair_loss)(*(x[:, 0] - x[:, 1] for x in (policy, reference)))
        if not self._run.loss:
            return each, {}
        return each, self._terms(
            PairOutputs.of(policy, reference, each, self._models.named(trained))
        )

    def _pair_loss(self, policy: jax.Array, reference: jax.Array) -> Any:
        """One pair at a time: Levanter's takes a mean, in which padding would count."""
        margins = (hax.named(margin, ()) for margin in (policy, reference))
        return dpo_loss_from_logps(*margins, beta=self._dpo.beta)[0]

    def _slots(self, members: Sequence[Sequence[int]]) -> Any:
        """For each place in each row, the number of its pair in the batch, or -1."""
        return np.array(
            [[*row, *[-1] * (self._layout.row_questions - len(row))] for row in members]
        )

    def _score(self, model: Any, pairs: Questions, rows: Sequence[int]) -> Any:
        return np.array([found for _, found in self._scorer.score(model, pairs, rows)])

    def _reference(self, data: Prepared, split: str, rows: Sequence[int]) -> Any:
        pairs, run = data.questions[split], self._run

        def compute() -> Any:
            return self._score(self._reference_model, pairs, rows)

        if run.execution.live_reference:
            return compute()
        if split not in self._looked_up:
            key = references.reference_key(run, data, split, rows) | {
                "attention": self._kernel,
                "mesh": [*self.trainer.device_mesh.shape.values(), jax.process_count()],
                "devices": [devices.identity(), os.environ.get("XLA_FLAGS")],
            }
            self._looked_up[split] = references.cached_log_probs(
                key, len(rows), compute, jax.process_index(), _from_first_rank
            )
            vars(self).pop("_reference_model", None)  # Without LoRA, a whole model's memory.
        return self._looked_up[split]

    @functools.cached_property
    def _reference_model(self) -> Any:
        """The policy before its first step: with a new adapter, the frozen weights as they are."""
        init = self._run.train.init
        if self._dpo.reference:
            return self._base_model(jnp.float32, self._dpo.reference)
        if init and init.load == "weights":
            with NodeFolder.open(init.run).checkpoints.loading(init.step or 0) as source:
                return self._models.joined(self._load_trained(source), self._frozen)
        return self._models.joined(self._first_trained(), self._frozen)


def _from_first_rank(value: Any) -> Any:
    return broadcast_one_to_all(value) if jax.process_count() > 1 else value
