"""A reference model's log-probabilities, computed once for all the runs that need them."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pinfold.data.batching.prepare import Prepared
from pinfold.data.shards.blocks import ArrayFile
from pinfold.data.shards.cached import build_once
from pinfold.data.tokens.questions import Questions
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.spec import is_worth_caching
from pinfold.store.documents import digest

_log = logging.getLogger(__name__)


class ReferenceScores:
    """The reference's log-probabilities of a run's examples, with a column for each reply."""

    def __init__(
        self,
        run: Run,
        score: Callable[[Questions, Sequence[int]], Any],
        release: Callable[[], object],
        rounding: Callable[[], Mapping[str, Any]],
        rank: int,
        from_first_rank: Callable[[Any], Any],
    ) -> None:
        """Take the engine's functions: `score` runs the reference model, and `release` frees it.

        `rounding` describes the kernels and the hardware. It is part of the cache's key, so that no
        result depends on which run filled the cache.
        """
        self._run, self._score, self._release, self._rounding = run, score, release, rounding
        self._rank, self._from_first_rank = rank, from_first_rank
        self._looked_up: dict[str, Any] = {}

    def for_training(self, data: Prepared) -> Any:
        """Return the scores of all training examples, or None if there are none to look up.

        None means that the objective has no reference, or that the engine runs it on each batch.
        """
        run, examples = self._run, data.questions["train"].rows
        if not run.objective_settings.has_reference or _is_live(run, examples):
            return None
        if run.benchmark:  # A benchmark times steps that look their scores up; any values will do.
            return np.zeros((examples, run.objective_settings.replies_per_example), np.float32)
        return self.of(data, "train", range(examples))

    def of(self, data: Prepared, split: str, rows: Sequence[int]) -> Any:
        """Return the scores of some examples of a split, or None if there is no reference."""
        run = self._run
        if not run.objective_settings.has_reference:
            return None
        compute = functools.partial(self._score, data.questions[split], rows)
        if run.execution.live_reference:
            return compute()
        if split not in self._looked_up:
            key = _reference_key(run, data, split, rows) | dict(self._rounding())
            shape = (len(rows), run.objective_settings.replies_per_example)
            self._looked_up[split] = _cached(key, shape, compute, self._rank, self._from_first_rank)
            if self._looked_up.keys() >= {"train", "validation"} & data.questions.keys():
                self._release()
        return self._looked_up[split]


def _is_live(run: Run, pairs: int) -> bool:
    """Return whether the reference model runs beside each batch, instead of being cached."""
    seen = run.train.batch_size * run.train.total_steps
    return run.execution.live_reference or not (is_worth_caching(seen, pairs) or run.benchmark)


def _reference_key(run: Run, data: Prepared, split: str, rows: Sequence[int]) -> dict[str, object]:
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


def _cached(
    key: object,
    shape: tuple[int, int],
    compute: Callable[[], Any],
    rank: int,
    from_first_rank: Callable[[Any], Any],
) -> Any:
    """Return the scores from the cache, computing them on all ranks if they are missing.

    Rank 0 alone holds the cache's lock, and tells the other ranks whether to join in computing.
    """
    pairs, computed = shape[0], []

    def build(folder: Path) -> dict[str, int]:
        _log.info("Computing the reference's log-probabilities of %d pairs", pairs)
        from_first_rank(np.True_)
        computed.append(compute())
        computed[0].astype("<f4").tofile(folder / "log_probs")
        return {"pairs": pairs}

    values = np.zeros(shape, np.float32)
    if rank:
        if from_first_rank(np.False_):
            compute()
    else:
        folder, _ = build_once("references", key, build)
        if not computed:
            _log.info("The reference's log-probabilities of %d pairs are in the cache", pairs)
            from_first_rank(np.False_)
        values = ArrayFile(folder / "log_probs", "<f4").read(0, values.size).reshape(shape)
    return from_first_rank(values)
