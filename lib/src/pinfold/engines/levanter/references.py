"""A reference model's log-probabilities, computed once for all the runs that need them."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all

from pinfold.data.blocks import ArrayFile
from pinfold.data.cached import build_once
from pinfold.store.documents import Document

_log = logging.getLogger(__name__)


def cached_log_probs(inputs: object, pairs: int, compute: Callable[[], Any]) -> Any:
    """Rank 0 alone holds the cache's lock, and tells the others whether to join in computing."""
    computed = []

    def build(folder: Path) -> Document:
        _log.info("Computing the reference's log-probabilities of %d pairs", pairs)
        _from_first_rank(np.True_)
        computed.append(compute())
        computed[0].astype("<f4").tofile(folder / "log_probs")
        return {"pairs": pairs}

    values = np.zeros((pairs, 2), np.float32)
    if jax.process_index():
        if _from_first_rank(np.False_):
            compute()
    else:
        folder, _ = build_once("references", inputs, build)
        if not computed:
            _log.info("The reference's log-probabilities of %d pairs are in the cache", pairs)
            _from_first_rank(np.False_)
        values = ArrayFile(folder / "log_probs", "<f4").read(0, 2 * pairs).reshape(pairs, 2)
    return _from_first_rank(values)


def _from_first_rank(value: Any) -> Any:
    return broadcast_one_to_all(value) if jax.process_count() > 1 else value
