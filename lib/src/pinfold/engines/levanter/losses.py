"""Choosing among Levanter's kernels for the loss. Its models have no setting that reaches them."""

import contextlib
from collections.abc import Iterator

from levanter.kernels.pallas.fused_cross_entropy_loss import api

IMPLEMENTATIONS = {
    "fused": "xla_fast_bwd",
    "plain": "reference",
    "xla": "xla",
    "batched_xla": "batched_xla",
}


@contextlib.contextmanager
def with_loss_kernel(name: str) -> Iterator[None]:
    usual, api._default_implementations = (
        api._default_implementations,
        lambda: (IMPLEMENTATIONS[name],),
    )
    try:
        yield
    finally:
        api._default_implementations = usual
