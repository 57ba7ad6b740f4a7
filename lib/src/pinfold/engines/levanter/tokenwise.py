"""RL and distillation on Levanter's models. A device's row is a prefix tree of whole sequences."""

import contextlib
import functools
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from levanter.trainer import Trainer

from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.trees import Pass, Tree, grow
from pinfold.engines import processor
from pinfold.engines.levanter import devices
from pinfold.engines.levanter.adapters import with_narrow_gradients
from pinfold.engines.levanter.arrays import compiled, whole
from pinfold.engines.levanter.base import LevanterEngine
from pinfold.engines.levanter.losses import JAX_OPS
from pinfold.engines.levanter.models import Models
from pinfold.engines.levanter.paged import PagedLevanter
from pinfold.engines.levanter.projections import for_training
from pinfold.engines.levanter.runtime import LevanterRuntime
from pinfold.engines.levanter.scoring import from_logits
from pinfold.engines.tokenwise import Extend, LocalTeacher, Tokenwise, in_passes
from pinfold.inference.generation import Generation
from pinfold.inference.paging import rounded, write_paged
from pinfold.inference.sizing import Sizing
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.tokenwise import CANDIDATES, WEIGHTS, Observed, Predictions, TokenBatch
from pinfold.preflight.memory import tree_tokens
from pinfold.store.location import Location

_LEAST_SIZE = 32


class TokenwiseEngine(Tokenwise, LevanterEngine):
    def __init__(self, run: Run, trainer: Trainer, kernel: str, models: Models) -> None:
        super().__init__(run, trainer, kernel, models)
        add = self._sharded(self._add_gradient, donate_args=(True,))
        self._accumulate = self.programs.carrying("tokenwise_gradient", add)
        observe = compiled(self._observe, trainer.compute_axis_mapping)
        self._observed = self.programs.shared("tokenwise_observed", observe)
        self._paged: PagedLevanter | None = None
        self._pending: tuple[Any, jax.Array] | None = None
        """The gradient that has yet to be applied, and its loss."""

    @property
    def rank(self) -> int:
        return int(jax.process_index())

    @property
    def ranks(self) -> int:
        return int(jax.process_count())

    @property
    def folder(self) -> Location | None:
        return Location.parse(self.run_folder) if self.run_folder else None

    @functools.cached_property
    def teacher(self) -> LocalTeacher:
        return LocalTeacher(self._run, LevanterRuntime, devices.identity() | {"devices": None})

    def gather[T](self, value: T) -> list[T]:
        if self.ranks == 1:
            return [value]
        content = np.frombuffer(pickle.dumps(value), np.uint8)
        sizes = multihost_utils.process_allgather(np.int32(len(content)))
        # Each size of array needs its own program.
        padded = np.pad(content, (0, _padded_size(int(sizes.max())) - len(content)))
        return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]

    def log_probs_of(self, batch: TokenBatch, by_reference: bool) -> Any:
        model = self._reference_model if by_reference else self.model
        passes = self._passes(TokenBatch(batch.sequences, {}))
        seen = [(rows, self._observed(model, tree)) for rows, tree, _ in passes]
        return _joined(batch, seen).log_probs

    def add_gradient(self, batch: TokenBatch) -> Observed:
        # A pass takes one large block of the heap. Freed pages on either side of it would count
        # towards the peak, although nothing uses them.
        processor.return_freed_memory()
        gradient, loss, seen = self._zeros(self.state.model), jnp.zeros(()), []
        for rows, tree, columns in self._passes(batch):
            arguments = (self.state.model, self._frozen, tree, columns)
            gradient, part, observed = self._accumulate(gradient, *arguments)
            loss += part
            seen.append((rows, observed))
        self._pending, joined = (gradient, loss), _joined(batch, seen)
        processor.return_freed_memory()
        return joined

    def update(self, step: int) -> dict[str, float]:
        assert self._pending, "add_gradient comes first"
        (gradient, loss), self._pending = self._pending, None
        return {"train/loss": float(loss)} | self._apply(step, gradient, loss)()

    def _validate(self, data: Prepared) -> dict[str, float]:
        rows = data.packed.get("validation")
        return self.procedure.validate(data) | (self._text_losses("eval", rows) if rows else {})

    def _lowered_step(self) -> Any:
        raise NotImplementedError("Planning refuses --exact for these runs.")

    @contextlib.contextmanager
    def _sampling(self) -> Iterator[Extend]:
        """Give each host a whole copy of the model, with its layers spread over its devices."""
        shape = self._run.model
        on_host = jax.tree.map(whole, (self.state.model, self._frozen))
        with devices.computing_on(jax.local_devices(backend="cpu")[0]):
            if not self._paged:
                count = min(jax.local_device_count(), shape.layers)
                sizing = Sizing(shape, self._run.train.compute_type, jax.default_backend(), count)
                self._paged = PagedLevanter(sizing)
            self._paged.load(self._models.joined(*on_host))
        del on_host
        yield functools.partial(_write, self._paged)
        self._paged.release()

    def _passes(self, batch: TokenBatch) -> Iterator[tuple[list[Any], Tree, dict[str, Any]]]:
        """Yield each pass: the rows of the columns that each device has, its trees, and columns."""
        layout = self._scorer.layout
        room = tree_tokens(self._run, self.trainer.config.per_device_parallelism)
        for dealt in in_passes(batch.sequences, layout.devices, room, layout.shares):
            trees = [grow([batch.sequences[n] for n in own], layout.shares) for own in dealt]
            unpadded, rows = Pass(trees, dealt), list(map(batch.rows_of, dealt))
            # Sizes follow from this pass alone, so that a resumed run rounds as an unbroken one.
            tokens, targets = map(_padded_size, unpadded.size)
            columns = {
                name: np.stack([_padded(values[own], targets) for own in rows])
                for name, values in batch.columns.items()
            }
            yield rows, unpadded.padded(self._scorer.row_length(tokens), targets), columns

    def _predict(self, model: Any, tree: Tree, candidates: Any = None) -> tuple[Any, Any]:
        ids = tree.targets[..., None]
        ids = ids if candidates is None else jnp.concatenate([ids, candidates], -1)
        look_up = functools.partial(_look_up, temperature=self.procedure.temperature)
        log_probs, entropies = from_logits(look_up, *self._scorer.head_inputs(model, tree), ids)
        # The results are copied to every host, so that reading them takes no collective.
        observed = jnp.stack([log_probs[..., 0], entropies], 1)
        return log_probs, jax.lax.with_sharding_constraint(observed, jax.P())

    def _observe(self, model: Any, tree: Tree) -> Any:
        return self._predict(model, tree)[1]

    def _add_gradient(
        self, total: Any, trained: Any, frozen: Any, tree: Tree, columns: dict[str, Any]
    ) -> tuple[Any, jax.Array, Any]:
        def loss(trained: Any) -> tuple[jax.Array, Any]:
            model = self._models.joined(trained, frozen)
            if jax.default_backend() == "cpu":
                model = with_narrow_gradients(model)
            model = for_training(model, self._run)
            log_probs, observed = self._predict(model, tree, columns.get(CANDIDATES))
            return jax.vmap(self._row_loss)(log_probs, tree.owners, columns).sum(), observed

        with hax.axis_mapping(self.trainer.compute_axis_mapping):
            (value, observed), gradient = jax.value_and_grad(loss, has_aux=True)(trained)
        return jax.tree.map(jnp.add, total, gradient), value, observed

    def _row_loss(self, log_probs: Any, owners: Any, columns: dict[str, Any]) -> jax.Array:
        is_real = owners >= 0

        def sample_mean(values: Any) -> Any:
            sums = jax.ops.segment_sum(jnp.where(is_real, values, 0), owners, len(owners))
            counts = jax.ops.segment_sum(is_real.astype(values.dtype), owners, len(owners))
            return (sums / jnp.maximum(counts, 1))[owners]

        # Masked on both sides of the loss, so that padding sends no NaN into the gradient.
        log_probs = jnp.where(is_real[:, None], log_probs, 0)
        candidates = log_probs[:, 1:] if CANDIDATES in columns else None
        losses = self.procedure.token_losses(
            Predictions(log_probs[:, 0], candidates, columns, sample_mean, JAX_OPS)
        )
        return jnp.where(is_real, losses * columns[WEIGHTS], 0).sum()


def _write(paged: PagedLevanter, drafts: Sequence[Generation]) -> Iterator[Generation]:
    with devices.computing_on(paged.devices[0]):
        yield from write_paged(paged, drafts)


def _look_up(logits: jax.Array, ids: jax.Array, temperature: float) -> tuple[Any, Any]:
    """Return the log-probabilities of some ids in each row of logits, and each row's entropy."""
    logits = logits / temperature
    totals = jax.nn.logsumexp(logits, -1, keepdims=True)
    every = jax.lax.stop_gradient(logits - totals)
    return jnp.take_along_axis(logits, ids, -1) - totals, -(jnp.exp(every) * every).sum(-1)


def _joined(batch: TokenBatch, seen: list[tuple[list[Any], Any]]) -> Observed:
    joined = np.zeros((2, batch.lengths.sum()), np.float32)
    for by_device, observed in seen:
        for rows, values in zip(by_device, np.asarray(observed), strict=True):
            joined[:, rows] = values[:, : len(rows)]
    return Observed(*joined)


def _padded(values: Any, length: int) -> Any:
    return np.pad(values, [(0, length - len(values))] + [(0, 0)] * (values.ndim - 1))


def _padded_size(size: int) -> int:
    """Round up to 2 or 3 times a power of two, since each size needs its own compilation."""
    power = rounded(max(size, _LEAST_SIZE))
    return 3 * power // 4 if _LEAST_SIZE < size <= 3 * power // 4 else power
