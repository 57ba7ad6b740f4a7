"""A run's spec as Levanter's configs."""

import math
from pathlib import Path

import jmp
from levanter.distributed import DistributedConfig
from levanter.layers.attention import AttentionBackend
from levanter.layers.rotary import (
    DefaultRotaryEmbeddingsConfig,
    Llama3RotaryEmbeddingsConfig,
    RotaryEmbeddingsConfig,
)
from levanter.models.llama import LlamaConfig
from levanter.models.qwen import Qwen3Config
from levanter.optim.config import AdamConfig
from levanter.tracker import NoopConfig
from levanter.trainer import TrainerConfig

from pinfold.spec.errors import InputError
from pinfold.spec.model import Transformer
from pinfold.spec.run import Run

_KERNEL_PLATFORM = {"nvte": "gpu", "splash": "tpu"}
_FLASH_BLOCK = {"cpu": 256, "gpu": 1024, "tpu": 1024}


def attention_kernel(run: Run, platform: str) -> str:
    """Always a named kernel: only from its default does Levanter fall back in silence."""
    asked = run.execution.attention
    if asked == "auto":
        return "splash" if platform == "tpu" else "jax_flash"
    if _KERNEL_PLATFORM.get(asked, platform) != platform:
        raise InputError(
            f"The attention kernel {asked} needs a {_KERNEL_PLATFORM[asked].upper()}, and JAX "
            f"found a {platform.upper()}. Choose from: auto, jax_flash, vanilla."
        )
    return asked


def model_config(run: Run, platform: str) -> LlamaConfig:
    model, seq_len = run.model, run.train.seq_len
    kernel = attention_kernel(run, platform)
    # jax_flash needs a block that divides the row, and turns into vanilla if it is longer.
    block = max(n for n in range(1, _FLASH_BLOCK[platform] + 1) if seq_len % n == 0)
    return {"qwen3": Qwen3Config, "llama": LlamaConfig}[model.architecture](
        max_seq_len=seq_len,
        hidden_dim=model.width,
        intermediate_dim=model.mlp_width,
        num_layers=model.layers,
        num_heads=model.heads,
        num_kv_heads=model.effective_kv_heads,
        head_dim=model.effective_head_size,
        layer_norm_epsilon=model.norm_eps,
        tie_word_embeddings=model.tie_embeddings,
        rope=_rope_config(model),
        attn_backend=AttentionBackend(kernel),
        flash_attention_block_size=block if kernel == "jax_flash" else None,
        gradient_checkpointing=run.execution.gradient_checkpointing,
    )


def adam_config(run: Run) -> AdamConfig:
    """At a peak rate of 1: `optimizer.build` keeps the real one in the optimizer's state."""
    optimizer, schedule = run.optimizer, run.schedule
    return AdamConfig(
        learning_rate=1.0,
        beta1=optimizer.beta1,
        beta2=optimizer.beta2,
        epsilon=optimizer.eps,
        weight_decay=optimizer.weight_decay,
        # No clipping as an endless bound, so that the state has one layout either way.
        max_grad_norm=optimizer.clip or math.inf,
        lr_schedule=schedule.shape,
        warmup=schedule.warmup,
        decay=schedule.decay,
        min_lr_ratio=schedule.floor or 0.0,
    )


def trainer_config(run: Run, scratch: Path) -> TrainerConfig:
    return TrainerConfig(
        id="pinfold",
        seed=run.train.seed,
        mp=jmp.get_policy(f"params=float32,compute={run.train.precision},output=float32"),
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


def _rope_config(model: Transformer) -> RotaryEmbeddingsConfig:
    scaling = model.rope_scaling
    if scaling is None:
        return DefaultRotaryEmbeddingsConfig(theta=model.rope_theta)
    return Llama3RotaryEmbeddingsConfig(
        theta=model.rope_theta,
        factor=scaling.factor,
        low_freq_factor=scaling.low_frequency,
        high_freq_factor=scaling.high_frequency,
        original_max_position_embeddings=scaling.original_length,
    )
