"""Next-token training, through Levanter's loader and step."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from levanter.layers.attention import AttentionMask
from levanter.models.lm_model import LmExample

from pinfold.data.prepare import Prepared
from pinfold.engines.levanter import optimizer
from pinfold.engines.levanter.arrays import placed_shapes
from pinfold.engines.levanter.base import LevanterEngine
from pinfold.engines.levanter.examples import TrainingExamples


class LanguageEngine(LevanterEngine):
    def updates(self, data: Prepared) -> Iterator[dict[str, float]]:
        loader = self.trainer.data_loader(TrainingExamples(self._run, data.texts, self._pad_id))
        step = self._compiled_step(self.state)
        for number, batch in enumerate(loader.iter_from_step(self.step), self.step + 1):
            state = optimizer.with_lr(self.state, self._run.lr_at(number))
            # Counted from 0, as in Levanter's own traces.
            with jax.profiler.StepTraceAnnotation("train", step_num=number - 1):
                self.state, loss = step(state, batch)
            yield {"train/loss": float(loss)} | optimizer.metrics(self._run, self.state.opt_state)

    def _compiled_step(self, like: Any) -> Any:
        """Levanter's step, without the wrapper that works out every sharding at each call."""

        def step(state: Any, batch: LmExample) -> tuple[Any, Any]:
            with hax.axis_mapping(self.trainer.parameter_axis_mapping):
                result = self.trainer._train_step(state, (batch,), {}, _no_hooks=True)
            return result.new_state, result.loss

        return jax.jit(
            step,
            donate_argnums=0,
            out_shardings=(jax.tree.map(lambda leaf: leaf.sharding, like), None),
        )

    def _validate(self, data: Prepared) -> dict[str, float]:
        return self._text_losses("eval", data.texts["validation"])

    def _trained_shape(self) -> Any:
        return self._model_shape

    def _first_trained(self) -> Any:
        return self._base_model(jnp.float32)

    def _whole_model(self, trained: Any) -> Any:
        return trained

    def _lowered_step(self) -> Any:
        trainer = self.trainer
        rows = (trainer.TrainBatch, hax.Axis("position", self._run.train.seq_len))

        def blank_batch() -> LmExample:
            ids = hax.zeros(rows, jnp.int32)
            mask = AttentionMask.causal().with_segment_ids(ids)
            return LmExample(tokens=ids, loss_weight=hax.zeros(rows), attn_mask=mask)

        state = placed_shapes(self._state_shape(), trainer.parameter_axis_mapping)
        batch = placed_shapes(eqx.filter_eval_shape(blank_batch), trainer.compute_axis_mapping)
        return self._compiled_step(state).lower(state, batch)
