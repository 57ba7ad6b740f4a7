"""Checking each of Levanter's kernels against a plain implementation."""

import contextlib
import functools
from typing import Any

import jax
import numpy as np

from pinfold.doctor.check import Figures, Setting
from pinfold.doctor.models import small_run
from pinfold.doctor.with_jax import PLATFORM, PRECISION, held
from pinfold.engines.engine import open_engine
from pinfold.machine import installed_versions
from pinfold.preflight.kernels import KERNEL_NEEDS
from pinfold.worker.environment import keep_libraries_at_home

keep_libraries_at_home()
_SEQ_LEN = 1024
_QUERY = ("batch", "position", "kv_head", "q_heads_per_group", "head_size")
_KEY = ("batch", "key_position", "kv_head", "head_size")


def attention(setting: Setting) -> Figures:
    import haliax as hax
    from levanter.layers import attention as levanter_attention

    from pinfold.engines.levanter import fa4

    rows, figures = jax.device_count(), Figures()
    segments = hax.named(np.tile(np.arange(_SEQ_LEN) // 300, (rows, 1)), _QUERY[:2])
    mask = levanter_attention.AttentionMask.causal().with_segment_ids(segments)

    def attend(kernel: str, *heads: Any) -> Any:
        named = map(hax.named, heads, (_QUERY, _KEY, _KEY))
        backend = levanter_attention.AttentionBackend("jax_flash" if kernel == "fa4" else kernel)
        options = {"mask": mask, "attn_backend": backend, "flash_block_size": 256}
        with fa4.in_place_of_jax_flash() if kernel == "fa4" else contextlib.nullcontext():
            output = levanter_attention.dot_product_attention(
                "position", "key_position", "head_size", *named, **options
            )
        return output.rearrange(_QUERY).array

    fused = {name: package for name, (on, package) in KERNEL_NEEDS.items() if on == PLATFORM}
    missing = {
        name: package for name, package in fused.items() if package not in installed_versions()
    }
    shapes = [(rows, _SEQ_LEN, 2, 4, 64), *[(rows, _SEQ_LEN, 2, 64)] * 2]
    engine: Any
    with open_engine(small_run(setting.scratch, "jax", PLATFORM, rows)) as engine:
        for kernel in ("jax_flash", *sorted(fused.keys() - missing.keys())):
            tested, plain = (functools.partial(attend, name) for name in (kernel, "vanilla"))
            with hax.axis_mapping(engine.trainer.compute_axis_mapping):
                figures |= held(kernel, tested, plain, shapes, PRECISION)
    return figures | {name: f"skipped: it needs {package}" for name, package in missing.items()}


def loss(setting: Setting) -> Figures:
    from levanter.kernels.pallas.fused_cross_entropy_loss import api

    from pinfold.engines.levanter.losses import IMPLEMENTATIONS

    targets, figures = (
        np.random.default_rng(1).integers(20_000, size=1024, dtype=np.int32),
        Figures(),
    )

    def ours(kernel: str, hidden: Any, weight: Any) -> Any:
        return api.fused_cross_entropy_loss_and_logsumexp_penalty(
            hidden, targets, weight / 16, reduction=None, implementation=IMPLEMENTATIONS[kernel]
        )

    def plain(hidden: Any, weight: Any) -> Any:
        return -jax.nn.log_softmax(hidden @ weight / 16)[np.arange(len(targets)), targets]

    for kernel in ("fused", "xla"):
        shapes = [(len(targets), 256), (256, 20_000)]
        figures |= held(kernel, functools.partial(ours, kernel), plain, shapes, PRECISION)
    return figures
