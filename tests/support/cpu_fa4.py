"""FlashAttention 4 with its CUDA kernel alone replaced: the code around it is Levanter's own."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from levanter.grug.attention import _fa4_cute

from pinfold.engines.levanter import devices, engine


@contextlib.contextmanager
def pretend_gpu(crosses_documents=False):
    """Yields the shapes of the queries that the kernel is given."""
    seen = []

    def kernel(q, k, v, lower_bounds, valid, *, sm_scale, **_):
        seen.append(q.shape)
        after_start = jnp.arange(k.shape[1]) >= lower_bounds[:, None, :, None]
        mask = (after_start | crosses_documents) & valid[:, None, :, None]
        wide = (x.astype(jnp.float32) for x in (q, k, v))
        found = jax.nn.dot_product_attention(*wide, mask=mask, scale=sm_scale, is_causal=True)
        return found.astype(q.dtype)

    with (
        mock.patch.object(devices, "start_jax", lambda _: "gpu"),
        mock.patch.object(engine, "installed_versions", lambda: {"flash-attn-4": "4"}),
        mock.patch.multiple(
            _fa4_cute,
            fa4_cute_attention_forward=kernel,
            gpu_compute_capability=lambda: 90,
            jax=mock.Mock(wraps=jax, default_backend=lambda: "gpu", Array=jax.Array),
        ),
    ):
        yield seen
