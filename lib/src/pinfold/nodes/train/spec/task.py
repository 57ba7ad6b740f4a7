"""Training with torch: the experiment supplies a `Task`, and the harness the rest."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pinfold.spec.base import Spec
from pinfold.spec.declarations import Declarations
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Positive
from pinfold.spec.loading import load_class

if TYPE_CHECKING:
    from pinfold.nodes.train.spec.run import Run

Example = Mapping[str, Any]
"""NumPy arrays by name. `weights`, if there, says how much of the loss each part counts for."""


class Task(Spec):
    """The base of an experiment's own torch model and data. Its fields are `torch.options`.

    Subclass it in a module beside `launch.py`. The launcher imports that module too, so import
    torch inside `build`.
    """

    section = "torch.options"

    def build(self, run: "Run") -> Any:
        """Return a `torch.nn.Module` with fresh weights, whose first `ModuleList` is its blocks.

        `forward` takes a batch, and returns `loss` and any other metrics, each as a sum over the
        batch. Rows of text have `tokens`, `segments` and `weights`.
        """
        raise InputError(f"{type(self).__name__} needs a method `build`, which returns the model.")

    def examples(self, run: "Run", split: str) -> Sequence[Example]:
        """Return the examples in `run.data.sources[split]`, for a run with no tokenizer."""
        raise InputError(f"Set data.tokenizer, or give {type(self).__name__} a method `examples`.")

    def check(self, run: "Run") -> None:
        """Raise InputError for a setting that the model cannot follow."""

    def parameters(self, run: "Run") -> int:
        """Return the number of the model's parameters.

        Default: those of the model that `build` makes, counted once, or else the `Transformer`'s.
        """
        return run.inventory.total if run.model.is_custom else run.model.parameters

    def flops_per_token(self, run: "Run") -> int:
        """Return a token's forward and backward FLOPs, for MFU and for `plan`'s time estimate."""
        if not run.model.is_custom:
            return run.model.flops_per_token(run.train.seq_len)
        return (
            6 * self.parameters(run) + 12 * run.model.layers * run.model.width * run.train.seq_len
        )

    def activations_outside_blocks(self, run: "Run") -> int:
        """Return how many float32 values a step holds per token. Default: 3 times the logits."""
        return 3 * run.model.vocab_size

    def decays(self, name: str, parameter: Any) -> bool:
        """Return whether weight decay applies. Default: to matrices, but not to embeddings."""
        return bool(parameter.ndim > 1 and "embed" not in name)

    def depends_on_placement(self, run: "Run") -> bool:
        """Return whether the model draws random numbers, or mixes a microbatch's examples.

        Default: yes. The microbatch, compiling and the kind of device are then in the run's id.
        """
        return True

    def summary(self, runs: Sequence[Mapping[str, Any]]) -> str:
        """Return text to print under a table of runs, each given as its JSON plus `options`."""
        return ""


HOOKS = tuple(
    name
    for name, member in vars(Task).items()
    if inspect.isfunction(member) and not name.startswith("_")
)
"""The methods of a task that the harness calls."""


class Torch(Declarations):
    """The task that a run trains. In a worker, each `run.torch.inputs[NAME]` is a local path."""

    section = "torch"
    alternatives = (("task", "options"),)

    task: str
    """The task's `MODULE:CLASS`.

    That module, and the experiment's modules that it imports, are in the id.
    """
    options: dict | None = None  # type: ignore[type-arg]
    tolerance: Positive | None = None
    """The difference that `reproduce` allows on other hardware, if the model amplifies rounding."""

    def _check(self) -> None:
        if not re.fullmatch(r"(?!\d)\w+:(?!\d)\w+", self.task):
            raise InputError(
                f"torch.task must be MODULE:CLASS, as in recipe:Mine, not {brief(self.task)}."
            )
        self.check_declarations("the task")

    @property
    def component(self) -> str:
        return self.task

    @property
    def module(self) -> str:
        return self.task.partition(":")[0]

    def load(self) -> Task:
        """Import the task's class, and make the task with its options."""
        task_class = load_class(self.task, "torch.task")
        if not issubclass(task_class, Task):
            raise InputError(f"torch.task: {self.task} must be a subclass of pinfold.Task.")
        return task_class.from_text(self.options or {})

    def resolved(self) -> "Torch":
        return self.replace(options=self.load().to_dict() or None)
