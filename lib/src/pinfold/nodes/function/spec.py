"""The nodes that train nothing: a function of the experiment, and the best of several nodes."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pinfold.spec.accelerators import Accelerator
from pinfold.spec.base import Spec
from pinfold.spec.components import check_component, check_options
from pinfold.spec.declarations import Declarations, check_parameters
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Count, Positive, as_path
from pinfold.spec.node import Derived, Node, Reference, check_name
from pinfold.spec.sources import Source, folders_in, sources_in

_LOWER_IS_BETTER = ("loss", "error", "perplexity", "bits", "ter")
_HIGHER_IS_BETTER: tuple[str, ...] = (
    "accuracy",
    "precision",
    "recall",
    "f1",
    "margin",
    "auc",
    "parsed",
)
_HIGHER_IS_BETTER += ("acc", "match", "em", "mcc", "bleu", "chrf")  # lm-evaluation-harness's.


class Resources(Spec):
    """What a function's job asks for, in place of the profile's. None of it is in the id."""

    section = "resources"

    cpus: Count | None = None
    memory_gib: Positive | None = None
    accelerator: str | None = None
    """Of its one node, as in `H100:1`. Default: none, whatever the profile gives to training."""

    def _check(self) -> None:
        if self.accelerator is not None:
            Accelerator.parse(self.accelerator, self.memory_gib or 1)


class Artifact(Node, Declarations):
    """The folder that `function(out, **inputs, **options)` fills. It may return metrics."""

    action: ClassVar[str] = "build"
    """Of its job."""
    first_parameter: ClassVar[str] = "the folder to write into"
    follows_file_names: ClassVar[bool] = False
    """Its output has a file for each of its source's, so their names are in its id."""
    uses_a_model: ClassVar[bool] = False
    """It has a `model`, takes an accelerator if there is one, and its function gets the `job`."""

    function: str
    """`MODULE:NAME`, in a module beside `launch.py`."""
    options: dict | None = None  # type: ignore[type-arg]
    """Values that JSON can hold, by the name of their parameter."""
    resources: Resources = Resources()

    def _check(self) -> None:
        check_name(self.name)
        check_component(self.function, f"The function of {self.name}", "prepare:split")
        check_parameters(self.name, self.inputs or {}, self.options or {})
        check_options(self.options or {}, self.name)
        self.check_declarations(self.name)
        if not self.is_guarded and (self.env or self.tools or self.network):
            raise InputError(
                f"{self.name} runs a function of pinfold's own, so env, tools and network would be "
                "ignored. Declare them beside the function that needs them."
            )

    @property
    def sources(self) -> dict[str, Source]:
        """The rows that it reads, by setting."""
        return sources_in(vars(self))

    @property
    def arguments(self) -> dict[str, object]:
        """The settings of a subclass that its function takes by name."""
        return {}

    @property
    def declarations(self) -> dict[str, Declarations]:
        return {"": self}

    @property
    def locations(self) -> dict[str, str]:
        paths = {f"{name}.path": source.path for name, source in self.sources.items()}
        return self.declared_inputs | paths | folders_in(vars(self))

    @property
    def components(self) -> list[str]:
        """The code that its settings name."""
        return [self.function]

    @property
    def wants_accelerator(self) -> bool:
        return self.uses_a_model or bool(self.resources.accelerator)


class Best(Node):
    """Stands for the winner among its candidates. It makes nothing of its own."""

    candidates: tuple[str, ...]
    metric: str
    highest: bool

    def _check(self) -> None:
        check_name(self.name)

    @property
    def locations(self) -> dict[str, str]:
        return {f"candidates.{number}": path for number, path in enumerate(self.candidates)}

    def derive(self, changes: Mapping[str, object]) -> Any:
        """Return a node with the winner's settings and these changes, which must give it a name.

        An evaluation stands for the run that it scores.
        """
        if not isinstance(changes, Mapping) or "name" not in changes:
            raise InputError(
                f'{self.name}.derive takes settings by path, with a name: {{"name": "more", ...}}.'
            )
        first: Any = self
        while isinstance(first, Best) or first.stands_for:
            path = first.candidates[0] if isinstance(first, Best) else first.stands_for
            if not isinstance(path, Reference):
                raise InputError(f"{self.name}.derive needs candidates that are nodes, not {path}.")
            first = path.node
        marked = first.replace(derived=Derived(best=self.as_path(), changed=()))
        return marked.override(changes)


def best(
    candidates: Iterable[Node],
    metric: str = "eval/loss",
    *,
    highest: bool | None = None,
    name: str | None = None,
) -> Best:
    """Return a node that stands for the candidate with the best final value of a metric.

    Candidates that differ only in their seeds count by their mean. One that diverged is left out.

    `highest` may be left out where the metric's name says it, as a loss or an accuracy does.
    """
    nodes = list(candidates) if isinstance(candidates, Iterable) else []
    if not nodes or not all(isinstance(node, Node) for node in nodes):
        raise InputError(f"best takes a list of runs or artifacts, not {brief(candidates)}.")
    if not isinstance(metric, str):
        raise InputError(f'best takes the name of a metric, such as "eval/loss": {brief(metric)}.')
    if highest is None and (highest := is_high_good(metric)) is None:
        raise InputError(
            f"best cannot tell whether a high {metric} is good. Pass highest=True or False."
        )
    name = name or _name_of_best([node.name for node in nodes], metric)
    return Best(name=name, candidates=tuple(map(as_path, nodes)), metric=metric, highest=highest)


def is_high_good(metric: str) -> bool | None:
    """By its last word alone: a high accuracy is good, and a high accuracy_drop is not."""
    stem = re.split("_per_|_with_|_norm$", metric.lower().rpartition("/")[2])[0]
    word = re.split("[^a-z0-9]+", stem)[-1]
    return word in _HIGHER_IS_BETTER if word in _HIGHER_IS_BETTER + _LOWER_IS_BETTER else None


def _name_of_best(names: list[str], metric: str) -> str:
    """After the words that the candidates' names start with: a sweep's is its base's name."""
    shared = []
    for words in zip(*(re.split(r"(?<!\de)-", name) for name in names), strict=False):
        if len(set(words)) > 1:
            break
        shared.append(words[0])
    by = [] if metric == "eval/loss" else [re.sub(r"\W+", "_", metric)]
    return "-".join(["best", *shared, *by])[:120]
