"""A run's spec as Levanter's configs."""

import functools
import math
from pathlib import Path
from typing import Any, cast

import jax
import jmp
from jax.experimental import mesh_utils
from levanter.distributed import DistributedConfig
from levanter.layers.attention import AttentionBackend
from levanter.optim.config import AdamConfig
from levanter.tracker import NoopConfig
from levanter.trainer import TrainerConfig
from levanter.utils.mesh import MeshConfig

from pinfold.engines.levanter.families import family_config
from pinfold.engines.levanter.projections import checkpoint_policy
from pinfold.nodes.train.spec.optimizer import AdamW
from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.memory import flash_block


def model_config(run: Run, platform: str, kernel: str) -> Any:
    kernel = "jax_flash" if kernel == "fa4" else kernel  # fa4 is patched in over jax_flash.
    return family_config(
        run.model,
        run.train.seq_len,
        attn_backend=AttentionBackend(kernel),
        flash_attention_block_size=flash_block(run, platform) if kernel == "jax_flash" else None,
        gradient_checkpointing=checkpoint_policy(run),
    )


def adam_config(run: Run) -> AdamConfig:
    """Configure AdamW at a constant rate of 1. `optimizer.build` keeps the real rate as state."""
    optimizer = cast(AdamW, run.optimizer)
    return AdamConfig(
        learning_rate=1.0,
        beta1=optimizer.beta1,
        beta2=optimizer.beta2,
        epsilon=optimizer.eps,
        weight_decay=optimizer.weight_decay,
        # An infinite bound stands for no clipping, so that the state has one layout either way.
        max_grad_norm=optimizer.clip or math.inf,
        skip_bad_steps=optimizer.skip_outliers or False,
        lr_schedule="constant",
        warmup=0,
    )


class _OneMesh(TrainerConfig):
    """A trainer config with all devices in one slice, so that weights are sharded across hosts.

    Levanter would take each GPU host for a slice, and it never shards weights across slices.
    """

    num_slices = 1

    @functools.cached_property
    def device_mesh(self) -> jax.sharding.Mesh:
        shape = {**self.mesh.axes, "replica_dcn": 1}
        # The tensor axis, which has the most traffic, varies fastest and so stays within a host.
        devices = mesh_utils.create_device_mesh(
            tuple(shape.values()), allow_split_physical_axes=True
        )
        return jax.sharding.Mesh(devices, tuple(shape))


def mesh_config(run: Run, devices: int) -> MeshConfig:
    copies, shards, tensor = run.execution.mesh.sizes(devices, run.model.width)
    return MeshConfig(
        axes={"replica": copies, "data": shards, "model": tensor},
        # Levanter maps only `heads`, an axis that its query, key and value weights do not have.
        shared_mapping={"kv_head": "model"},
    )


def trainer_config(run: Run, scratch: Path) -> TrainerConfig:
    return _OneMesh(
        mesh=mesh_config(run, jax.device_count()),
        id="pinfold",
        seed=run.train.seed,
        mp=jmp.get_policy(f"params=float32,compute={run.train.compute_type},output=float32"),
        num_train_steps=run.train.total_steps,
        train_batch_size=run.train.batch_size,
        per_device_parallelism=run.execution.microbatch or -1,
        # The supervisor decides on checkpoints, trackers and losses that are not finite.
        load_checkpoint=False,
        tracker=NoopConfig(),
        crash_on_nan=False,
        crash_on_inf=False,
        log_dir=scratch,
        log_jaxprs=False,
        log_xla_hlo=False,
        require_accelerator=False,
        distributed=DistributedConfig(initialize_jax_distributed=False),
    )
