"""A reference model's log-probabilities, computed once for all the runs that need them."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pinfold.data.batching.prepare import Prepared
from pinfold.data.shards.blocks import ArrayFile
from pinfold.data.shards.cached import build_once
from pinfold.nodes.train.spec.run import Run
from pinfold.store.documents import Document, digest

_WORTH_CACHING = 0.5
"""A run that sees a smaller share of the training pairs scores only those, as it goes."""
_log = logging.getLogger(__name__)


def is_live(run: Run, pairs: int) -> bool:
    """Whether the reference runs beside each batch."""
    seen = run.train.batch_size * run.train.total_steps
    return run.execution.live_reference or (seen < _WORTH_CACHING * pairs and not run.benchmark)


def reference_key(run: Run, data: Prepared, split: str, rows: Sequence[int]) -> Document:
    """The engine adds what else moves rounding, so no result depends on who filled the cache."""
    pairs, names = (
        data.questions[split],
        ("weights", "reference", "init", "lock", "harness", "drift"),
    )
    return {
        "pairs": [pairs.folder.name, digest(pairs.numbers[list(rows)].tolist())],
        "inputs": {name: data.inputs.get(name) for name in names},
        "model": run.model.replace(weights=None).to_dict(),
        "own": run.jax and [run.jax.to_dict(), data.inputs.get("code")],
        "seed": None if run.model.weights else run.train.seed,
        "precision": run.train.precision,
        "has_adapter": bool(run.adapter),
    }


def cached_log_probs(
    key: object,
    pairs: int,
    compute: Callable[[], Any],
    rank: int,
    from_first_rank: Callable[[Any], Any],
) -> Any:
    """Rank 0 alone holds the cache's lock, and tells the others whether to join in computing."""
    computed = []

    def build(folder: Path) -> Document:
        _log.info("Computing the reference's log-probabilities of %d pairs", pairs)
        from_first_rank(np.True_)
        computed.append(compute())
        computed[0].astype("<f4").tofile(folder / "log_probs")
        return {"pairs": pairs}

    values = np.zeros((pairs, 2), np.float32)
    if rank:
        if from_first_rank(np.False_):
            compute()
    else:
        folder, _ = build_once("references", key, build)
        if not computed:
            _log.info("The reference's log-probabilities of %d pairs are in the cache", pairs)
            from_first_rank(np.False_)
        values = ArrayFile(folder / "log_probs", "<f4").read(0, 2 * pairs).reshape(pairs, 2)
    return from_first_rank(values)
