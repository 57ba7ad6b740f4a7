"""An objective owns a run's rows, its length, its loss and its metrics."""

import abc
import pkgutil
from collections.abc import Mapping
from typing import Any, ClassVar

from pinfold.data.batching.prepare import Prepared
from pinfold.data.shards.shelf import Recipe
from pinfold.data.tokens.corpus import TokenCache, is_tokenized
from pinfold.data.tokens.token_shards import token_recipe
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.components import OBJECTIVES, TASK_TRAINER
from pinfold.spec.errors import InputError
from pinfold.spec.paths import why_missing
from pinfold.spec.sources import is_trained_on
from pinfold.store.records import Record

_MOST_STEPS = 10**9


class Objective(abc.ABC):
    """A launcher imports it too, so it imports a framework only inside a loss."""

    trainers: ClassVar[dict[str, str]]
    """By engine, `MODULE:CLASS` of what takes its steps."""
    reads_plain_text: ClassVar[bool] = True
    options_in_a_row: ClassVar[int] = 0
    """If not 0, a row is a tree: a prompt, and this many replies that share it."""
    has_reference: ClassVar[bool] = False
    """It scores its rows with a second, frozen model."""

    def __init__(self, run: Run, cache: TokenCache) -> None:
        self.run = run
        self.cache = cache

    @property
    def trainer(self) -> str:
        return TASK_TRAINER if self.run.torch else self.trainers[self.run.engine_name]

    @property
    def text_splits(self) -> list[str]:
        """The splits that hold plain text."""
        own = () if self.reads_plain_text else self.own_splits
        plain = (split for split, source in self.run.data.sources.items() if not source.raw)
        return [split for split in plain if split not in own and not split.startswith("tasks.")]

    @property
    def own_splits(self) -> list[str]:
        """The splits that have this objective's kind of rows."""
        return [s for s in self.run.data.sources if s == "validation" or is_trained_on(s)]

    @property
    def sharded_splits(self) -> list[str]:
        """The splits that are tokenized in shards, which is all but tasks and raw data."""
        return [*self.text_splits, *(() if self.reads_plain_text else self.own_splits)]

    def recipe_for(self, split: str) -> Recipe:
        """Return how the shards of one of `sharded_splits` are made."""
        run, home = self.run, self.cache.home
        if split in self.text_splits:
            return token_recipe(run.data.sources[split], Tokenizer.of(run.data), home)
        from pinfold.data.tokens.question_shards import question_recipe  # It imports NumPy.

        return question_recipe(run, split, home)

    def tokenized_splits(self, digests: Mapping[str, str]) -> list[str]:
        """Return those of `sharded_splits` whose tokens are in the cache."""
        return [split for split in self.sharded_splits if self._is_tokenized(split, digests[split])]

    def _is_tokenized(self, split: str, source_digest: str) -> bool:
        run, home = self.run, self.cache.home
        if split in self.text_splits:
            source = run.data.sources[split]
            return is_tokenized(source, source_digest, Tokenizer.of(run.data), home)
        from pinfold.data.tokens.question_shards import are_tokenized  # It imports NumPy.

        return are_tokenized(run, split, source_digest, home)

    @property
    def counts_packed_rows(self) -> bool:
        """Whether its length needs the training data tokenized and packed."""
        run = self.run
        is_declared = run.data.train.tokens and self.reads_plain_text
        return bool(run.train.epochs and "train" in self.sharded_splits and not is_declared)

    def steps_for(self, rows: int) -> int:
        """Return the run's length, once a job has counted its training rows."""
        return self.run.train.steps_for(rows)

    @abc.abstractmethod
    def prepare(self, digests: Mapping[str, str]) -> Prepared:
        """Every split as rows, checked. `digests` names each source."""

    @property
    @abc.abstractmethod
    def has_known_length(self) -> bool:
        """False if it comes from data that another node has yet to make."""

    @abc.abstractmethod
    def _measure(self, digests: Mapping[str, str]) -> tuple[int, int]: ...

    def length(self, digests: Mapping[str, str]) -> tuple[int, int]:
        """In steps and in tokens, from what the data really holds."""
        steps, tokens = self._measure(digests)
        if steps > _MOST_STEPS:
            train = self.run.train
            length = f"epochs={train.epochs}" if train.epochs else f"tokens={train.tokens}"
            raise InputError(f"train.{length} is more than the limit of 10^9 steps.")
        return steps, tokens

    def defaults(self) -> dict[str, object]:
        """Overrides that spell out its own, so that two spellings give one id."""
        return self._adapter_at("lora")

    def metrics(self) -> list[str]:
        """Those that the run will end with, beside its texts' and tasks'."""
        scored = ["eval/loss", "eval/loss_with_padding"] if self.run.data.validation else []
        return ["train/loss", "train/grad_norm", *scored]

    def check_going_on(self, parent: Record, has_same_base: bool) -> None:  # noqa: B027
        """Raises if the run cannot take up the whole state of the run with this record."""

    def levanter_loss(self, model: Any, example: Any, *, key: Any = None) -> Any:
        """Of packed rows, for Levanter's own step."""
        raise NotImplementedError

    def _adapter_at(self, setting: str) -> dict[str, object]:
        lora = self.run.adapter
        return {"lora": None, setting: lora.resolved()} if lora else {}

    def _require(self, *settings: str) -> None:
        for setting in settings:
            if why := why_missing(self.run.get(setting)):
                raise InputError(f"The run's length needs {setting}, which is missing. {why}")


def objective_of(run: Run, cache: TokenCache | None = None) -> Objective:
    kind = pkgutil.resolve_name(OBJECTIVES[run.objective_name])
    objective: Objective = kind(run, cache or TokenCache())
    return objective
