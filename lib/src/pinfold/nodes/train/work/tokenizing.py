"""A run's data, made ready on CPU nodes: tokenized by an array, then joined, checked and packed."""

import functools
from pathlib import Path
from typing import cast

from pinfold.data.shards import cached
from pinfold.data.shards.shelf import Recipe
from pinfold.data.tokens.corpus import WHOLE_ROWS, TokenCache
from pinfold.nodes.map.work.attempt import Sharded
from pinfold.nodes.train.spec.run import Run
from pinfold.nodes.train.spec.tokenizing import TokenizingJob
from pinfold.nodes.train.work.stored_data import on_stored_copies
from pinfold.objectives.base import objective_of
from pinfold.store.records import FinalFields, Row
from pinfold.worker.leader import WorkContext


class Tokenizing(Sharded):
    def __init__(self, job: TokenizingJob, scratch: Path) -> None:
        super().__init__(job, scratch)
        cached.share_through(self._home)

    def has_finished(self, attempt: WorkContext) -> bool:
        return False

    @functools.cached_property
    def _run(self) -> Run:
        """The run, pointed at the stored copies of its tokenizer and of its unsharded splits.

        The sharded splits are read through the listed parts, and keep their paths for messages.
        """
        run, header = cast(TokenizingJob, self._job).run, self._job.header
        rest = [split for split in run.data.sources if split not in self._listed]
        return on_stored_copies(run, header, self._folder.store, self._scratch, rest)

    def _recipe(self, name: str) -> Recipe:
        return objective_of(self._run, TokenCache(self._home)).recipe_for(name)

    def _finish(self, attempt: WorkContext) -> FinalFields:
        digests, texts = self._job.inputs, objective_of(self._run).text_splits
        units: dict[str, str] = {
            name: self._run.data.sources[name].text_unit if name in texts else WHOLE_ROWS
            for name in self._listed
        }
        parts = {(digests[name], unit): self._parts(name) for name, unit in units.items()}
        cache = TokenCache(self._home, self._job.workers, self._check_stop, parts)
        data = objective_of(self._run, cache).prepare(digests)
        described, final = data.describe(None), Row()
        for name, split in data.splits.items():
            final |= {f"{name}/rows": split.rows, f"{name}/tokens": described[name]["tokens"]}
        return {"final": final, "data": described}
