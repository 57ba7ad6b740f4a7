"""What the engines on Levanter share: the model, its state and checkpoints, and evaluation."""

import abc
import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from levanter.layers.attention import AttentionMask
from levanter.models.lm_model import LmExample, LmHeadModel, split_activations
from levanter.trainer import Trainer
from levanter.trainer_state import TrainerState

from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.rows import Packed
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.engines.choices import task_metrics
from pinfold.engines.engine import Loaded
from pinfold.engines.levanter import adapters, devices, optimizer
from pinfold.engines.levanter.arrays import (
    compiled,
    from_hugging_face,
    in_pieces,
    placed_shapes,
    to_hugging_face,
    whole,
)
from pinfold.engines.levanter.examples import ValidationExamples
from pinfold.engines.levanter.models import Models
from pinfold.engines.levanter.own_model import refuse_leaks
from pinfold.engines.levanter.programs import Programs
from pinfold.engines.levanter.scoring import Scorer
from pinfold.engines.levanter.storage import load_checkpoint, save_checkpoint, saved_weights
from pinfold.models.export.verify import checked_places
from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.kernels import loss_kernel
from pinfold.store.records import EngineSetup
from pinfold.store.runs import NodeFolder


def _logits(model: LmHeadModel, ids: hax.NamedArray, places: Any) -> Any:
    wide = jax.tree.map(lambda x: x.astype(jnp.float32) if eqx.is_array(x) else x, model)
    hidden, _ = split_activations(wide.activations(ids, AttentionMask.causal()))
    chosen = hidden.rearrange(("batch", "position", "embed")).array[0, places]
    return chosen @ wide.get_lm_head().rearrange(("embed", "vocab")).array


def _updated(state: Any, gradient: Any, loss: Any) -> tuple[Any, dict[str, Any]]:
    state, _ = state.take_step(gradient, loss=loss, key=state.training_key)
    return state, optimizer.outcome(state.opt_state)


class LevanterEngine(abc.ABC):
    """The base of the engines on Levanter. Its state and checkpoints hold only trained weights."""

    def __init__(self, run: Run, trainer: Trainer, kernel: str, models: Models) -> None:
        self._run = run
        self.trainer = trainer
        self._kernel = kernel
        self._models = models
        # Traced here, because the thread that hashes a checkpoint has no mesh to trace under.
        self._trained_shape = eqx.filter_eval_shape(trainer.mp.cast_to_param, models.trained_shape)
        self.model_config = models.config
        # As Levanter's `train_lm` splits them, so that a seed gives the same initial weights.
        self._adapter_key, _, self._model_key, self._training_key = jax.random.split(
            jax.random.PRNGKey(trainer.config.seed), 4
        )
        self.programs = programs = Programs(run, models.config)
        mapping = trainer.compute_axis_mapping
        self._sum_losses = programs.shared("losses", compiled(self._losses, mapping))
        self._logits = programs.shared("logits", compiled(_logits, mapping))
        self._scorer = Scorer(run, trainer, self.model_config, programs)
        self._zeros = self._sharded(lambda trained: jax.tree.map(jnp.zeros_like, trained))
        self._update = programs.carrying("update", self._sharded(_updated, donate_args=(True,)))
        self.state: Any = None
        self.run_folder: str | None = None

    @abc.abstractmethod
    def updates(self, data: Prepared) -> Iterator[Mapping[str, float]]: ...

    @abc.abstractmethod
    def _validate(self, data: Prepared) -> dict[str, float]: ...

    @abc.abstractmethod
    def _lowered_step(self) -> Any:
        """Lower the program that needs the most memory, from shapes alone."""

    @property
    def step(self) -> int:
        return int(self.state.step)

    @property
    def model(self) -> Any:
        return self._models.joined(self.state.model, self._frozen)

    def describe(self) -> EngineSetup:
        return {
            "attention": self._kernel,
            "loss_kernel": loss_kernel(self._run, jax.default_backend()),
            "microbatch": self.trainer.config.per_device_parallelism,
            "mesh": list(self._run.execution.mesh.sizes(jax.device_count(), self._run.model.width)),
            "hardware": devices.describe_hardware(self._run.train.compute_type),
        }

    def initialize(self) -> None:
        self._start_from(self._first_trained())

    def load(self, source: str, what: Loaded) -> None:
        if what == "state":
            self.state = self._load(self._state_shape(), source)
        elif what == "export":
            self.state = dataclasses.replace(self._state_shape(), model=self._load_trained(source))
        else:
            self._start_from(self._load_trained(source))

    def save(self, target: str) -> Callable[[], object]:
        # Checked at every save: weights that start at zero can hide a leak until they are trained.
        if self._run.jax:
            refuse_leaks(self._run, self.model, self.trainer)
        return save_checkpoint(self.state.saveable_state, self.step, target)

    def weights_sha256(self) -> str:
        return self._sha256(map(in_pieces, jax.tree.leaves(self.state.model)))

    def saved_sha256(self, source: str) -> str:
        return self._sha256(saved_weights(source, self._trained_shape))

    def evaluate(self, data: Prepared) -> dict[str, float]:
        metrics = self._validate(data) if "validation" in data.splits else {}
        for split, rows in data.texts.items():
            if split.startswith("texts."):
                metrics |= self._text_losses(f"eval/{split.replace('.', '/')}", rows)
        score = functools.partial(self._scorer.score, self.model)
        return metrics | task_metrics(data, self._run.train.eval_rows, score)

    def probe(self, data: Prepared) -> dict[str, float]:
        """Return nothing: the loader and collectives run in the step, and cannot be timed apart."""
        return {}

    def step_memory(self) -> dict[str, int]:
        """Return the compiler's count of one device's bytes in a step, without making weights."""
        memory = self._lowered_step().compile().memory_analysis()
        return {
            "state": memory.argument_size_in_bytes,
            "results": memory.output_size_in_bytes - memory.alias_size_in_bytes,
            "temporaries": memory.temp_size_in_bytes,
        }

    def profiling(self, folder: Path) -> contextlib.AbstractContextManager[None]:
        return jax.profiler.trace(folder)

    def hugging_face_weights(self) -> Mapping[str, Any]:
        return to_hugging_face(self.model)

    def logits(self, tokens: Any) -> Any:
        # One copy for each device, as kernels that shard the batch need. The padding at the
        # end, which fills a kernel's block, is seen by no earlier token.
        padded = np.resize(tokens, self._scorer.row_length(len(tokens)))
        copies = np.tile(padded, (self.trainer.config.data_axis_size, 1))
        with jax.default_matmul_precision("highest"):
            ids = hax.named(copies, ("batch", "position"))
            return whole(self._logits(self.model, ids, checked_places(len(tokens))))

    @functools.cached_property
    def _pad_id(self) -> int:
        return Tokenizer.of(self._run.data).pad_id

    @functools.cached_property
    def _frozen(self) -> Any:
        """The frozen base weights under an adapter, or None if the run has no adapter."""
        return self._base_model(self.trainer.mp.compute_dtype) if self._run.adapter else None

    @functools.cached_property
    def _reference_model(self) -> Any:
        """The policy before its first step: with a new adapter, the frozen weights as they are."""
        init = self._run.train.init
        if weights := self._run.objective_settings.reference_weights:
            return self._base_model(jnp.float32, weights)
        if init and init.load == "weights":
            with NodeFolder.open(init.run).checkpoints.loading(init.step or 0) as source:
                return self._models.joined(self._load_trained(source), self._frozen)
        return self._models.joined(self._first_trained(), self._frozen)

    def _first_trained(self) -> Any:
        """Return the initial trained weights of a run that has no `train.init`."""
        if not (lora := self._run.adapter):
            return self._base_model(jnp.float32)
        trained = self._sharded(self._models.new_adapters)(self._adapter_key)
        if not lora.embeddings:
            return trained
        widen = functools.partial(jax.tree.map, lambda table: jnp.array(table, jnp.float32))
        return [*trained, self._sharded(widen)(adapters.tables_of(self._frozen))]

    def _apply(self, step: int, gradient: Any, loss: Any) -> Callable[[], dict[str, float]]:
        """Apply a gradient summed over passes, and return a function that reads the metrics."""
        state = optimizer.with_lr(self.state, self._run, step)
        self.state, outcome = self._update(state, gradient, loss)
        return functools.partial(optimizer.metrics, self._run, step, outcome)

    def _sha256(self, arrays: Iterable[Iterable[Any]]) -> str:
        hasher, leaves = hashlib.sha256(), jax.tree.leaves_with_path(self._trained_shape)
        for (path, leaf), pieces in zip(leaves, arrays, strict=True):
            hasher.update(f"{jax.tree_util.keystr(path)} {leaf.dtype} {leaf.shape}\n".encode())
            for piece in pieces:
                hasher.update(np.ascontiguousarray(piece).data)
        return hasher.hexdigest()

    def _key(self, step: int, number: int) -> Any:
        """Return the random key of one pass, as a NumPy array so that every host has it."""
        return np.random.SeedSequence([self._run.train.seed, step, number]).generate_state(2)

    def _placed_shapes(self) -> tuple[Any, Any]:
        """Return the sharded shapes of the state and of the frozen weights."""
        frozen = eqx.filter_eval_shape(self.trainer.mp.cast_to_compute, self._models.shape)
        shapes = (self._state_shape(), frozen if self._run.adapter else None)
        state, frozen = placed_shapes(shapes, self.trainer.parameter_axis_mapping)
        return state, frozen

    def _base_model(self, dtype: Any, weights: str | None = None) -> Any:
        if path := weights or self._run.model.weights:
            mapping = self.trainer.parameter_axis_mapping
            return from_hugging_face(self._models.shape, path, dtype, mapping)
        draw = self._sharded(lambda key: (self._models.random(key),))
        shared = self.programs.shared("weights", draw, first_like=lambda _: self._models.shape)
        return shared(self._model_key)[0]

    def _sharded(self, function: Any, **options: Any) -> Any:
        """Compile a function whose results are sharded over the devices as weights are."""
        mapping = self.trainer.parameter_axis_mapping
        return hax.named_jit(
            function, axis_resources=mapping, out_axis_resources=mapping, **options
        )

    def _new_state(self, trained: Any, key: jax.Array) -> Any:
        return TrainerState.init(self.trainer.optimizer, trained, key=key, mp=self.trainer.mp)

    def _state_shape(self) -> Any:
        return eqx.filter_eval_shape(
            self._new_state, self._models.trained_shape, self._training_key
        )

    def _start_from(self, trained: Any) -> None:
        start = self._sharded(self._new_state, donate_args=(True, False))
        self.state = start(trained, self._training_key)

    def _load_trained(self, source: str) -> Any:
        return self._load(self._models.trained_shape, source, subpath="model")

    def _load(self, shape: Any, source: str, **options: Any) -> Any:
        mapping, mesh = self.trainer.parameter_axis_mapping, self.trainer.device_mesh
        return load_checkpoint(shape, source, axis_mapping=mapping, mesh=mesh, **options)

    def _text_losses(self, prefix: str, rows: Packed) -> dict[str, float]:
        examples = ValidationExamples(self._run, rows, self._pad_id)
        totals, model = np.zeros(4), self.model
        for batch in self.trainer.data_loader(examples, self.trainer.EvalBatch):
            totals += whole(self._sum_losses(model, batch))
        masked, targets, unmasked, positions = totals.tolist()
        metrics = {f"{prefix}/loss": masked / max(1, targets)}
        if self._run.train.count_padding:
            metrics[f"{prefix}/loss_with_padding"] = unmasked / max(1, positions)
        return metrics

    def _losses(self, model: LmHeadModel, example: LmExample) -> Any:
        """Return the sum of losses and the count, over the targets and then over all positions."""
        targets = example.loss_weight
        real_rows = hax.any(targets > 0, axis="position").astype(jnp.float32)
        not_last = LmExample.causal_loss_mask(targets.resolve_axis("position"))
        positions = hax.ones_like(targets) * real_rows * not_last
        everywhere = dataclasses.replace(example, loss_weight=positions)
        losses = self.trainer.mp.cast_to_compute(model).compute_next_token_loss(
            everywhere, reduction=None
        )
        return jnp.stack(
            [hax.sum(x).scalar() for x in (losses * targets, targets, losses, positions)]
        )
