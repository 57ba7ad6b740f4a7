"""The log-probabilities of options, from rows that are prefix trees."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from levanter.layers.attention import AttentionMask
from levanter.models.lm_model import split_activations
from levanter.trainer import Trainer

from pinfold.data.batching.trees import Pass, Tree, TreeLayout, sizer
from pinfold.data.sets.choices import MAX_CHOICES
from pinfold.data.tokens.questions import Question, Questions
from pinfold.engines.levanter.arrays import compiled, whole
from pinfold.engines.levanter.families import is_windowed
from pinfold.engines.levanter.programs import Programs
from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.memory import LOGITS_AT_ONCE

_QUESTIONS_PER_ROW = 64
_CHUNK_QUESTIONS = 256
_SAMPLE_PASSES = 32


class Scorer:
    def __init__(self, run: Run, trainer: Trainer, model_config: Any, programs: Programs) -> None:
        self._trainer = trainer
        self._block = model_config.flash_attention_block_size
        self._takes_masks = str(model_config.attn_backend) in ("jax_flash", "vanilla")
        # Levanter measures a window along the row, which in a tree is not along the text.
        is_plain = run.model.is_native and not is_windowed(run.model, run.train.seq_len)
        self.layout = TreeLayout(
            devices=trainer.config.data_axis_size,
            row_tokens=run.train.seq_len,
            row_questions=_QUESTIONS_PER_ROW,
            shares=self._takes_masks and is_plain,
        )
        log_probs = compiled(self.log_probs, trainer.compute_axis_mapping)
        self.on_devices = programs.shared("log_probs", log_probs)

    def score(
        self, model: Any, questions: Questions, rows: Sequence[int]
    ) -> Iterator[tuple[Question, Any]]:
        """Yield each question with its options' log-probabilities, whatever the batch size."""
        pad = None
        for numbers in itertools.batched(rows, _CHUNK_QUESTIONS * self.layout.devices):
            chunk = questions.read(numbers)
            passes = self.layout.passes(chunk)
            pad = pad or self.sizer(passes)
            scores: dict[int, Any] = {}
            for part in passes:
                for members, sums in zip(
                    part.members,
                    self.run(model, pad(part), MAX_CHOICES * _QUESTIONS_PER_ROW),
                    strict=True,
                ):
                    ends = np.cumsum([len(chunk[number].options) for number in members], dtype=int)
                    scores |= dict(zip(members, np.split(sums, ends), strict=False))
            yield from ((question, scores[number]) for number, question in enumerate(chunk))

    def run(self, model: Any, rows: Tree, options: int) -> Any:
        return whole(self.on_devices(model, rows, options))

    def sizer(self, passes: Iterator[Pass] | list[Pass]) -> Callable[[Pass], Tree]:
        return sizer(
            itertools.islice(passes, _SAMPLE_PASSES), self.row_length, 2 * self.layout.row_tokens
        )

    def row_length(self, tokens: int) -> int:
        """Round up to a length that the kernel takes. Below its block size, jax_flash takes any."""
        unit = 16 if self._takes_masks else 128
        length = -(-tokens // unit) * unit
        return (
            -(-tokens // self._block) * self._block
            if length >= (self._block or math.inf)
            else length
        )

    def log_probs(self, model: Any, rows: Tree, options: int, key: Any = None) -> jax.Array:
        """Return each option's log-probability, in an array of rows by `options`."""
        per_token = self.token_log_probs(model, rows, key)
        return jnp.where(
            rows.owners[..., None] == jnp.arange(options), per_token[..., None], 0
        ).sum(1)

    def token_log_probs(self, model: Any, rows: Tree, key: Any = None) -> jax.Array:
        """Return the log-probability of each scored token, computing logits only for those."""
        log_probs: jax.Array = from_logits(
            _chosen, *self.head_inputs(model, rows, key), rows.targets
        )
        return log_probs

    def head_inputs(self, model: Any, rows: Tree, key: Any = None) -> tuple[jax.Array, jax.Array]:
        """Return the state that predicts each scored token, and the head's matrix."""
        model = self._trainer.mp.cast_to_compute(model)
        tokens, positions, ends = (
            hax.auto_sharded(hax.named(array, ("batch", "position")))
            for array in (rows.tokens, rows.positions, rows.ends)
        )
        mask = AttentionMask.causal().with_segment_ids(ends)
        if self.layout.shares:
            index = hax.arange(tokens.resolve_axis("position"))
            key_ends = ends.rename({"position": "key_position"}).broadcast_axis(index.axes)
            mask = AttentionMask(is_causal=True, explicit_mask=key_ends > index)
        hidden, _ = split_activations(model.activations(tokens, mask, key=key, pos_ids=positions))
        hidden = hidden.rearrange(("batch", "position", "embed")).array
        predicting = jnp.take_along_axis(hidden, rows.sources[..., None], axis=1)
        head = model.get_lm_head().rearrange(("vocab", "embed")).array
        return predicting, head


def from_logits(
    function: Callable[[jax.Array, jax.Array], Any], hidden: jax.Array, head: jax.Array, ids: Any
) -> Any:
    """Return `function(logits, ids)`, with the logits of only some tokens of each row at a time."""

    def block(part: tuple[jax.Array, jax.Array]) -> Any:
        logits = jnp.einsum("bte,ve->btv", part[0], head, preferred_element_type=jnp.float32)
        return function(logits, part[1])

    rows, count = ids.shape[:2]
    blocks = -(-count // LOGITS_AT_ONCE)
    if blocks == 1:
        return block((hidden, ids))

    def split(array: jax.Array) -> jax.Array:
        padding = [(0, 0), (0, -count % blocks)] + [(0, 0)] * (array.ndim - 2)
        return jnp.pad(array, padding).reshape(rows, blocks, -1, *array.shape[2:]).swapaxes(0, 1)

    def join(array: jax.Array) -> jax.Array:
        return array.swapaxes(0, 1).reshape(rows, -1, *array.shape[3:])[:, :count]

    return jax.tree.map(join, jax.lax.map(jax.checkpoint(block), (split(hidden), split(ids))))


def _chosen(logits: jax.Array, targets: jax.Array) -> jax.Array:
    chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    return chosen - jax.nn.logsumexp(logits, axis=-1)
