"""The engine on Levanter: its models, optimizer, loader, step loop and checkpoint format."""

import contextlib
import dataclasses
import hashlib
import logging
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from haliax.state_dict import to_torch_compatible_state_dict
from jax.experimental import multihost_utils
from levanter.layers.attention import AttentionMask
from levanter.models.lm_model import LmExample, LmHeadModel
from levanter.trainer import Trainer

from pinfold.data.packing import Packing
from pinfold.spec.run import Run
from pinfold.store.documents import Document
from pinfold.train.engine import Seat
from pinfold.train.levanter import config, devices, optimizer
from pinfold.train.levanter.examples import TrainingExamples, ValidationExamples
from pinfold.train.levanter.storage import load_checkpoint, save_checkpoint


@contextlib.contextmanager
def open_levanter(run: Run, seat: Seat) -> Iterator["LevanterEngine"]:
    platform = devices.start_jax(seat)
    with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
        trainer_config = config.trainer_config(run, Path(scratch))
        trainer_config.initialize()
        # Levanter opens a log file of its own; the attempt's log already gets every line.
        for handler in logging.getLogger().handlers[:]:
            if isinstance(handler, logging.FileHandler) and scratch in handler.baseFilename:
                logging.getLogger().removeHandler(handler)
                handler.close()
    with Trainer(trainer_config, optimizer.build(run), _loss, add_default_hooks=False) as trainer:
        yield LevanterEngine(run, trainer, platform)


def _loss(model: LmHeadModel, example: LmExample, *, key: Any = None) -> Any:
    """The mean over rows of each one's weighted sum; `TrainingExamples` says why."""
    weighted = model.compute_next_token_loss(example, key=key, reduction=None)
    return hax.sum(weighted) / example.tokens.axis_size("batch")


def _whole(array: jax.Array) -> Any:
    """In this host's memory, whichever hosts hold its shards."""
    if array.is_fully_addressable:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


class LevanterEngine:
    def __init__(self, run: Run, trainer: Trainer, platform: str) -> None:
        self._run = run
        self.trainer = trainer
        self.model_config = config.model_config(run, platform)
        # As Levanter's `train_lm` splits them, so that a seed gives the same initial weights.
        _, _, self._model_key, self._training_key = jax.random.split(
            jax.random.PRNGKey(trainer.config.seed), 4
        )
        self._sum_losses = hax.named_jit(self._losses, axis_resources=trainer.compute_axis_mapping)
        self.state: Any = None

    @property
    def step(self) -> int:
        return int(self.state.step)

    def describe(self) -> Document:
        return {
            "attention": str(self.model_config.attn_backend),
            "microbatch": self.trainer.config.per_device_parallelism,
            "mesh": list(self._run.execution.mesh.sizes(jax.device_count())),
            "hardware": devices.describe_hardware(self._run.train.precision),
        }

    def initialize(self) -> None:
        self._adopt(self._fresh_state())

    def load(self, source: str, what: Literal["weights", "state"]) -> None:
        shape = eqx.filter_eval_shape(self._fresh_state)
        where = {
            "axis_mapping": self.trainer.parameter_axis_mapping,
            "mesh": self.trainer.device_mesh,
        }
        if what == "state":
            self._adopt(load_checkpoint(shape, source, **where))
        else:
            model = load_checkpoint(shape.model, source, subpath="model", **where)
            state = self.trainer.initial_state(self._training_key, model=model)
            self._adopt(hax.shard(state, self.trainer.parameter_axis_mapping))

    def save(self, target: str) -> None:
        save_checkpoint(self.state.saveable_state, self.step, target)

    def weights_sha256(self) -> str:
        hasher = hashlib.sha256()
        for path, leaf in jax.tree.leaves_with_path(self.state.model):
            hasher.update(f"{jax.tree_util.keystr(path)} {leaf.dtype} {leaf.shape}\n".encode())
            hasher.update(np.ascontiguousarray(_whole(leaf)).data)
        return hasher.hexdigest()

    def updates(self, rows: Packing, pad_id: int) -> Iterator[dict[str, float]]:
        loader = self.trainer.data_loader(TrainingExamples(self._run, rows, pad_id))
        for info in self.trainer.training_steps(self.state, loader.iter_from_step(self.step)):
            self.state = info.state
            yield {
                "train/loss": info.loss,
                "train/grad_norm": float(info.opt_state.grad_norm),
                "train/lr": info.opt_state.lr,
            }

    def evaluate(self, rows: Packing, pad_id: int) -> dict[str, float]:
        examples = ValidationExamples(self._run, rows, pad_id)
        totals = np.zeros(4)
        for batch in self.trainer.data_loader(examples, self.trainer.EvalBatch):
            totals += np.array(self._sum_losses(self.state.eval_model, batch), np.float64)
        masked, targets, unmasked, positions = totals.tolist()
        metrics = {"eval/loss": masked / max(1, targets)}
        if self._run.train.count_padding:
            metrics["eval/loss_with_padding"] = unmasked / max(1, positions)
        return metrics

    def step_memory(self) -> dict[str, int]:
        trainer, train = self.trainer, self._run.train
        rows = (trainer.TrainBatch, hax.Axis("position", train.seq_len))

        def blank_batch() -> LmExample:
            ids = hax.zeros(rows, jnp.int32)
            mask = AttentionMask.causal().with_segment_ids(ids)
            return LmExample(tokens=ids, loss_weight=hax.zeros(rows), attn_mask=mask)

        def placed(make: Any, mapping: Any) -> Any:
            shapes = eqx.filter_eval_shape(make)
            shardings = hax.partitioning.infer_resource_partitions(shapes, mapping)
            pairs = zip(jax.tree.leaves(shapes), jax.tree.leaves(shardings), strict=True)
            leaves = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s) for x, s in pairs]
            return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

        state = placed(self._fresh_state, trainer.parameter_axis_mapping)
        batch = placed(blank_batch, trainer.compute_axis_mapping)
        step = jax.jit(
            lambda state, batch: trainer._train_step(state, (batch,), {}, _no_hooks=True),
            donate_argnums=(0, 1),
        )
        found: Any = step.lower(state, batch).compile().memory_analysis()
        return {
            "state": found.argument_size_in_bytes,
            "results": found.output_size_in_bytes - found.alias_size_in_bytes,
            "temporaries": found.temp_size_in_bytes,
        }

    def profiling(self, folder: Path) -> contextlib.AbstractContextManager[None]:
        return jax.profiler.trace(folder)

    def hugging_face_weights(self) -> Mapping[str, Any]:
        model = jax.tree.map(_whole, self.state.model)
        # Renaming and reshaping are each host's own business, on its own processor.
        host = jax.sharding.Mesh(np.array(jax.local_devices(backend="cpu")[:1]), ("host",))
        with hax.axis_mapping({}), jax.set_mesh(host):
            return dict(to_torch_compatible_state_dict(model))

    def logits(self, tokens: Any) -> Any:
        def forward(model: LmHeadModel, ids: hax.NamedArray) -> Any:
            logits = model(ids, AttentionMask.causal())
            return logits.rearrange(("batch", "position", "vocab")).array[0]

        forward = hax.named_jit(forward, axis_resources=self.trainer.compute_axis_mapping)
        # One copy for each device, as kernels that shard the batch need.
        copies = np.tile(tokens, (self.trainer.config.data_axis_size, 1))
        with jax.default_matmul_precision("highest"):
            return _whole(forward(self.state.eval_model, hax.named(copies, ("batch", "position"))))

    def _fresh_state(self) -> Any:
        vocabulary = hax.Axis("vocab", self._run.model.vocab_size)
        return self.trainer.initial_state(
            self._training_key,
            model_init=jax.tree_util.Partial(
                lambda key: self.model_config.build(vocabulary, key=key), self._model_key.copy()
            ),
        )

    def _adopt(self, state: Any) -> None:
        opt_state = optimizer.with_peak_lr(state.opt_state, self._run.optimizer.lr)
        self.state = dataclasses.replace(state, opt_state=opt_state)

    def _losses(self, model: LmHeadModel, example: LmExample) -> Any:
        """The sum of losses and the count, over the targets and then over all positions."""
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
