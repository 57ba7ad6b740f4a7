"""Training on chats as prefix trees, on a CPU, where a step need not have one shape.

So padding is not computed, a system prompt is computed once a pass, and logits are made only for
replies. The batches and the loss are those of the packed rows.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np

from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.rows import documents_in, spread_rows
from pinfold.data.batching.trees import Pass, Tree
from pinfold.data.tokens.questions import Question
from pinfold.engines.engine import Pending
from pinfold.engines.levanter.adapters import with_narrow_gradients
from pinfold.engines.levanter.examples import TrainingExamples
from pinfold.engines.levanter.language import LanguageEngine
from pinfold.engines.levanter.projections import for_training


class ChatEngine(LanguageEngine):
    @property
    def _takes_trees(self) -> bool:
        run = self._run
        needs_rows = run.loss or run.train.z_loss or self._objective.has_own_loss
        needs_rows = needs_rows or self._objective.transform.changes_rows
        needs_rows = needs_rows or run.execution.reduce_once or run.execution.loss_kernel != "auto"
        return jax.default_backend() == "cpu" and self._scorer.layout.shares and not needs_rows

    def updates(self, data: Prepared) -> Iterator[Mapping[str, float]]:
        return self._tree_updates(data) if self._takes_trees else super().updates(data)

    def _validate(self, data: Prepared) -> dict[str, float]:
        if not self._takes_trees:
            return super()._validate(data)
        packed = data.chats["validation"]
        rows = spread_rows(packed.rows, self._run.train.eval_rows)
        scored = self._scorer.score(self.model, packed.chats, packed.members_of(rows))
        sums = np.sum(
            [(log_probs[0], chat.options[0].scored.sum()) for chat, log_probs in scored], 0
        )
        return {"eval/loss": float(-sums[0] / sums[1])}

    def _tree_updates(self, data: Prepared) -> Iterator[Mapping[str, float]]:
        run, layout = self._run, self._scorer.layout
        examples = TrainingExamples(run, data.packed, self._pad_id)
        add = self._sharded(self._add_gradient, donate_args=(True,))
        accumulate = self.programs.carrying("chat_gradient", add)

        def passes(step: int) -> list[Pass]:
            chats = (chat for row in examples.rows_of(step) for chat in documents_in(row))
            return layout.passes([Question([chat]) for chat in chats])

        steps = range(run.train.total_steps)
        pad = self._scorer.sizer(itertools.chain.from_iterable(map(passes, steps)))
        for step in steps[self.step :]:
            trees = list(map(pad, passes(step)))
            count = np.float32(sum((tree.owners >= 0).sum() for tree in trees))
            gradient, loss = self._zeros(self.state.model), jnp.zeros(())
            for number, tree in enumerate(trees):
                arguments = (self.state.model, self._frozen, tree, count, self._key(step, number))
                gradient, part = accumulate(gradient, *arguments)
                loss += part
            yield Pending(functools.partial(_metrics, loss, self._apply(step + 1, gradient, loss)))

    def _add_gradient(
        self, total: Any, trained: Any, frozen: Any, rows: Tree, count: Any, key: Any
    ) -> tuple[Any, jax.Array]:
        def loss(trained: Any) -> jax.Array:
            model = self._models.joined(trained, frozen, is_training=True)
            model = for_training(with_narrow_gradients(model), self._run)
            log_probs = self._scorer.token_log_probs(model, rows, key)
            return jnp.divide(-jnp.where(rows.owners >= 0, log_probs, 0).sum(), count)

        with hax.axis_mapping(self.trainer.compute_axis_mapping):
            value, gradient = jax.value_and_grad(loss)(trained)
        return jax.tree.map(jnp.add, total, gradient), value


def _metrics(loss: Any, read_update: Callable[[], dict[str, float]]) -> dict[str, float]:
    return {"train/loss": float(loss)} | read_update()
