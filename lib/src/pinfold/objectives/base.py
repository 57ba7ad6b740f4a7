"""The classes that every objective extends."""

import abc
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from pinfold.data.batching.prepare import Prepared
from pinfold.data.shards.shelf import Recipe
from pinfold.data.tokens.corpus import TokenCache, is_tokenized
from pinfold.data.tokens.token_shards import token_recipe
from pinfold.data.tokens.tokenizer import Tokenizer
from pinfold.nodes.train.spec.data import is_trained_on
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.arrays import Array, Sequences, Tokens
from pinfold.objectives.registry import OBJECTIVES
from pinfold.objectives.spec import ObjectiveSettings
from pinfold.objectives.terms import Terms
from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError
from pinfold.spec.loading import load_class
from pinfold.spec.paths import why_missing
from pinfold.store.records import Record

if TYPE_CHECKING:
    from numpy.random import Generator

    from pinfold.data.batching.transforms import RowTransform, TrainingRow

_MOST_STEPS = 10**9


class Settings(Spec):
    """The base of an objective's `Options`. Its fields are the run's `objective.options`."""

    section = "objective.options"


class BaseObjective(abc.ABC):
    """An objective: which examples a run trains on, for how many steps, and by which loss.

    A launcher imports it too, so it imports no framework. Its loss gets `Ops` from the engine.
    """

    settings_class: ClassVar[type[ObjectiveSettings]]
    """The section that a run with this objective must have."""
    Options: ClassVar[type[Settings]] = Settings

    def __init__(self, run: Run, cache: TokenCache) -> None:
        self.run = run
        self.cache = cache
        options = run.objective.options if run.objective else None
        self.options: Any = self.Options.from_text(options or {})

    @property
    def reads_plain_text(self) -> bool:
        return self.run.objective_settings.layout == "rows"

    @functools.cached_property
    def terms(self) -> Terms:
        """The experiment's extra loss term and metrics, if it has any."""
        return Terms(self.run)

    @property
    def text_splits(self) -> list[str]:
        """The splits that hold plain text."""
        objective_splits = () if self.reads_plain_text else self.own_splits
        plain = (split for split, source in self.run.data.sources.items() if not source.raw)
        return [
            split
            for split in plain
            if split not in objective_splits and not split.startswith("tasks.")
        ]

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
        run, cache_folder = self.run, self.cache.home
        if split in self.text_splits:
            return token_recipe(run.data.sources[split], Tokenizer.of(run.data), cache_folder)
        from pinfold.data.tokens.question_shards import question_recipe  # It imports NumPy.

        return question_recipe(run, split, cache_folder)

    def tokenized_splits(self, digests: Mapping[str, str]) -> list[str]:
        """Return those of `sharded_splits` whose tokens are in the cache."""
        return [split for split in self.sharded_splits if self._is_tokenized(split, digests[split])]

    def _is_tokenized(self, split: str, source_digest: str) -> bool:
        run, cache_folder = self.run, self.cache.home
        if split in self.text_splits:
            source = run.data.sources[split]
            return is_tokenized(source, source_digest, Tokenizer.of(run.data), cache_folder)
        from pinfold.data.tokens.question_shards import are_tokenized  # It imports NumPy.

        return are_tokenized(run, split, source_digest, cache_folder)

    @property
    def counts_packed_rows(self) -> bool:
        """Whether the run's length is known only once the training data is tokenized and packed."""
        run = self.run
        is_declared = run.data.train.tokens and self.reads_plain_text
        return bool(run.train.epochs and "train" in self.sharded_splits and not is_declared)

    def steps_for(self, rows: int) -> int:
        """Return the run's length, once a job has counted its training rows."""
        return self.run.train.steps_for(rows)

    @abc.abstractmethod
    def prepare(self, digests: Mapping[str, str]) -> Prepared:
        """Return every split as checked rows. `digests` identifies each source's content."""

    @property
    @abc.abstractmethod
    def has_known_length(self) -> bool:
        """Whether the run's length is known, and does not wait for data from another node."""

    @abc.abstractmethod
    def _measure(self, digests: Mapping[str, str]) -> tuple[int, int]: ...

    def length(self, digests: Mapping[str, str]) -> tuple[int, int]:
        """Return the run's length in steps and in tokens, from what the data really holds."""
        steps, tokens = self._measure(digests)
        if steps > _MOST_STEPS:
            train = self.run.train
            length = f"epochs={train.epochs}" if train.epochs else f"tokens={train.tokens}"
            raise InputError(f"train.{length} is more than the limit of 10^9 steps.")
        return steps, tokens

    def defaults(self) -> dict[str, object]:
        """Return overrides that spell out the objective's defaults, so that a run has one id."""
        run, settings = self.run, self.run.objective_settings
        changes: dict[str, object] = {}
        if settings.default_evaluations and not (run.train.eval_every or run.train.evaluations):
            changes["train.evaluations"] = settings.default_evaluations
        if run.adapter:
            setting = f"{settings.section}.lora" if settings.section else "lora"
            changes |= {"lora": None, setting: run.adapter.resolved()}
        if run.objective:
            is_usual = run.objective.component == OBJECTIVES[settings.objective]
            spelled_out = run.objective.replace(options=self.options.to_dict() or None)
            changes["objective"] = None if is_usual else spelled_out
        return changes

    def metrics(self) -> list[str]:
        """Return the names of the run's final metrics, other than those of its texts and tasks."""
        scored = ["eval/loss", "eval/loss_with_padding"] if self.run.data.validation else []
        distilled = ["train/text_loss"] if self.run.distill else []
        return ["train/loss", "train/grad_norm", *distilled, *scored]

    def check_going_on(self, parent: Record, has_same_base: bool) -> None:
        """Raise InputError if the run cannot continue from the whole state of this parent run."""
        lineage = parent.get("lineage")
        began_with_weights = lineage and lineage.get("load") == "weights"
        has_own_reference = "reference" in parent["inputs"] or began_with_weights
        had_reference = Run.from_dict(parent["spec"]).objective_settings.has_reference
        had_same_reference = has_same_base and had_reference and not has_own_reference
        settings = self.run.objective_settings
        if settings.has_reference and not (settings.reference_weights or had_same_reference):
            raise InputError(
                f"train.init.load=state would go on from {parent['name']} with a reference that it "
                "did not have. Load only the weights, which then become the reference."
            )

    def try_functions(self, digests: Mapping[str, str]) -> None:  # noqa: B027
        """Call the experiment's functions on a little data, and raise InputError if one fails."""

    def _require(self, *settings: str) -> None:
        for setting in settings:
            if why := why_missing(self.run.get(setting)):
                raise InputError(f"The run's length needs {setting}, which is missing. {why}")


class TokenObjective(BaseObjective):
    """An objective on packed rows, with a loss for each token."""

    def change_row(self, row: "TrainingRow", rng: "Generator") -> None:
        """Change a training row's tokens or loss weights in place, ahead of `data.transform`."""

    def token_losses(self, tokens: Tokens) -> Array:
        """Return the loss of each token. The engine takes their mean, by the rows' weights."""
        return tokens.losses

    def checked_losses(self, tokens: Tokens) -> Array:
        """Return `token_losses`, if that gives one loss for each token."""
        losses = self.token_losses(tokens)
        if getattr(losses, "shape", None) != tokens.losses.shape:
            raise InputError(
                f"{type(self).__name__}.token_losses must return one loss for each token, in the "
                "shape of tokens.losses. Leave their mean to the engine."
            )
        return losses

    @property
    def has_own_loss(self) -> bool:
        """Whether the loss differs from the one that an engine's fused kernel computes."""
        return type(self).token_losses is not TokenObjective.token_losses

    @functools.cached_property
    def transform(self) -> "RowTransform":
        """The transform that is applied to each training row before the model sees it."""
        from pinfold.data.batching.transforms import RowTransform  # It imports NumPy.

        changes_rows = type(self).change_row is not TokenObjective.change_row
        return RowTransform(self.run, self.change_row if changes_rows else None)


class SequenceObjective(BaseObjective):
    """An objective on groups of replies, with a loss for each group."""

    @abc.abstractmethod
    def sequence_losses(self, sequences: Sequences) -> tuple[Array, dict[str, Array]]:
        """Return each example's loss, and the values of the experiment's extra loss terms."""

    @abc.abstractmethod
    def sequence_metrics(self, sequences: Sequences) -> dict[str, Array]:
        """Return the metrics of each example, from arrays in float64.

        A metric named `loss` is logged in place of the engine's own figure, which is in float32.
        """


def objective_of(run: Run, cache: TokenCache | None = None) -> BaseObjective:
    component = run.objective_component
    objective_class = load_class(component, "objective")
    if not issubclass(objective_class, BaseObjective):
        raise InputError(
            f"objective: {component} must extend one of the objectives in pinfold.extend."
        )
    wanted, actual = objective_class.settings_class, run.objective_settings
    if not isinstance(actual, wanted):
        fix = f"Set {wanted.section}" if wanted.section else f"Unset {actual.section}"
        raise InputError(
            f"The objective {run.get('objective.name')} and the run's sections do not go together. "
            f"{fix}, or unset objective."
        )
    return objective_class(run, cache or TokenCache())


def without_own_objective(run: Run) -> Run:
    """Return a run whose data can be tokenized without importing the experiment's code."""
    return run.replace(objective=None) if run.objective and run.objective.is_guarded else run
