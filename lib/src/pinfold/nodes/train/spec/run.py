"""A whole run, and the builders that make many from one."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pinfold.engines.registry import TASK_TRAINER, TRAITS, EngineTraits
from pinfold.nodes.train.spec.data import Data
from pinfold.nodes.train.spec.execution import Checkpoints, Execution
from pinfold.nodes.train.spec.functions import Jax, Loss
from pinfold.nodes.train.spec.optimizer import AdamW, Divergence, Muon, Optimizer
from pinfold.nodes.train.spec.rates import own_share
from pinfold.nodes.train.spec.schedule import Schedule
from pinfold.nodes.train.spec.sections import check_sections
from pinfold.nodes.train.spec.task import Torch
from pinfold.nodes.train.spec.training import Training
from pinfold.objectives.distill.spec import Distill
from pinfold.objectives.lm.spec import Text
from pinfold.objectives.preference.spec import Dpo
from pinfold.objectives.registry import OBJECTIVES, PROCEDURES
from pinfold.objectives.rl.spec import Rl
from pinfold.objectives.sft.spec import Sft
from pinfold.objectives.spec import Objective, ObjectiveSettings
from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError, brief
from pinfold.spec.field_types import Use
from pinfold.spec.inventory import Inventory, Parameter, counted, size_of
from pinfold.spec.lora import Lora
from pinfold.spec.model import Transformer, divisors
from pinfold.spec.node import NAME, Node, check_name, split_reference
from pinfold.spec.signature import Call

_TEXT = Text()


class Rung(Spec):
    """A run's place in a ladder. Like its name, these are labels, and not in the id."""

    section = "rung"

    ladder: str
    size: str


class Run(Node):
    """A training run: a model, its data, an optimizer and a length."""

    kind: ClassVar[str] = "pinfold.nodes.train.plan.kind:RunKind"
    trains: ClassVar[bool] = True

    suffix: str | None = None
    """A label in the id, which gives a probe its own folder, apart from the run that it copies."""
    rung: Annotated[Rung | None, Use.NOT_IN_ID] = None
    benchmark: Literal["steps"] | None = None
    """A mode, set by `benchmark`, that only times steps: no checkpoint, evaluation or export."""
    model: Transformer
    optimizer: AdamW | Muon | Optimizer
    schedule: Schedule = Schedule()
    data: Data
    train: Training
    objective: Objective | None = None
    """The run's objective. Default: that of `sft`, `dpo` or `rl`, or else language modelling."""
    sft: Sft | None = None
    dpo: Dpo | None = None
    rl: Annotated[Rl | None, Use.IN_ID_IF_SET] = None
    distill: Annotated[Distill | None, Use.IN_ID_IF_SET] = None
    lora: Lora | None = None
    """An adapter for any objective. It may also be set in the objective's own section."""
    loss: Loss | None = None
    engine: Literal["levanter", "torch"] | None = None
    """The engine that trains the run. Default: `torch` if that section is set, else `levanter`."""
    torch: Torch | None = None
    """The experiment's own torch model, trained by the torch engine."""
    jax: Jax | None = None
    """The experiment's own JAX model, trained by Levanter."""
    divergence: Divergence = Divergence()
    checkpoints: Annotated[Checkpoints, Use.NOT_IN_ID] = Checkpoints()
    execution: Annotated[Execution, Use.NOT_IN_ID] = Execution()

    def _check(self) -> None:
        check_name(self.name)
        if self.suffix is not None:
            check_name(self.suffix, "suffix")
        batch, microbatch = self.train.batch_size, self.execution.microbatch
        if microbatch and batch % microbatch:
            raise InputError(
                f"execution.microbatch ({microbatch}) must divide train.batch_size ({batch}). "
                f"Choose from: {divisors(batch)}."
            )
        check_sections(self)

    def check_needs(self, known: Mapping[str, Node]) -> None:
        if path := self.references.get("train.init.run"):
            name, part = split_reference(path)
            parent = known.get(name)
            if part or (parent and parent.has_job and not (parent.trains or parent.stands_for)):
                raise InputError(
                    f"{self.label}: train.init takes a whole run, not {path}. For a model in "
                    "Hugging Face format, use pinfold.pretrained."
                )

    @property
    def checkpoint_read(self) -> tuple[str, int] | None:
        step = self.get("train.init.step")
        return None if step is None else ("train.init.run", step)

    @property
    def assumed_shape(self) -> Any:
        return getattr(self.model.weights, "assumed_shape", None)

    @property
    def wants_accelerator(self) -> bool:
        return True

    @property
    def uses_wandb(self) -> bool:
        return "wandb" in self.execution.trackers

    @property
    def objective_sections(self) -> list[ObjectiveSettings]:
        """The objectives' sections that are set. A valid run has at most one."""
        return [value for value in self._values().values() if isinstance(value, ObjectiveSettings)]

    @functools.cached_property
    def objective_settings(self) -> ObjectiveSettings:
        return next(iter(self.objective_sections), _TEXT)

    @property
    def objective_component(self) -> str:
        """The `MODULE:CLASS` of the run's objective."""
        usual = OBJECTIVES[self.objective_settings.objective]
        return self.objective.component if self.objective else usual

    @classmethod
    def objective_classes(cls) -> list[type[ObjectiveSettings]]:
        """Return the class of each objective's section."""
        bases = (field.base for field in cls.field_types().values())
        return [base for base in bases if issubclass(base, ObjectiveSettings)]

    @property
    def trainer(self) -> str:
        """The `MODULE:CLASS` of the engine's class that takes this run's steps."""
        layout = "tokenwise" if self.procedure else self.objective_settings.layout
        return TASK_TRAINER if self.torch else self.traits.trainers[layout]

    @property
    def procedure(self) -> str | None:
        """The `MODULE:CLASS` that makes the run's batches as it goes, for RL or distillation."""
        return next((PROCEDURES[name] for name in PROCEDURES if getattr(self, name)), None)

    @property
    def takes_trees(self) -> bool:
        """Whether Levanter lays the run's batches out as prefix trees, on every platform."""
        return bool(self.procedure or self.objective_settings.replies_per_example)

    @property
    def needs_all_logits(self) -> bool:
        """Whether a loss term of the experiment gets the logits, which no fused kernel keeps."""
        return bool(self.loss) and self.objective_settings.layout != "sequences"

    @property
    def adapter(self) -> Lora | None:
        """The run's LoRA adapter, in whichever section it is set."""
        return self.lora or self.objective_settings.lora

    @property
    def adapter_setting(self) -> str:
        """The path of the setting that holds the run's adapter, or would hold one."""
        section = self.objective_settings
        return f"{section.section}.lora" if section.lora and not self.lora else "lora"

    @property
    def engine_name(self) -> str:
        return self.engine or ("torch" if self.torch else "levanter")

    @property
    def traits(self) -> EngineTraits:
        return TRAITS[self.engine_name]

    @property
    def inventory(self) -> Inventory:
        if not self.model.is_native:
            return counted("of_model", self)
        tensors = self.model.tensors
        return Inventory(self.adapter.upon(tensors) if self.adapter else tensors)

    @property
    def trained(self) -> dict[str, Parameter]:
        parameters = self.inventory.parameters.items()
        return {
            n: p for n, p in parameters if p.is_trained and not self.optimizer.treatment(n).frozen
        }

    @property
    def trained_parameters(self) -> int:
        if self.optimizer.groups or (self.adapter and self.model.is_foreign):
            return size_of(self.trained.values())
        return self.adapter.parameters(self.model) if self.adapter else self.parameters

    @property
    def parameters(self) -> int:
        if self.torch:
            return self.torch.load().parameters(self)
        return self.inventory.total if self.jax else self.model.parameters

    @property
    def non_embedding_parameters(self) -> int:
        if self.jax:
            return self.inventory.non_embedding
        return self.parameters if self.model.is_custom else self.model.non_embedding_parameters

    @property
    def flops_per_token(self) -> int:
        model, length = self.model, self.train.seq_len
        if self.torch:
            return self.torch.load().flops_per_token(self)
        if self.jax:
            return 6 * self.inventory.multiplied + 12 * model.layers * model.width * length
        return model.flops_per_token(length)

    def without_frozen_gradients(self, flops: int) -> int:
        """Return the part of a full step's FLOPs that this run spends.

        Under an adapter the weights need no gradient, which is one of a step's three products.
        """
        return flops * 2 // 3 if self.adapter else flops

    @property
    def depends_on_placement(self) -> bool:
        """Whether training draws random numbers, or takes statistics over a microbatch."""
        if self.torch:
            return self.torch.load().depends_on_placement(self)
        if self.adapter and self.adapter.dropout:
            return True
        return not self.model.is_native and self.inventory.depends_on_placement

    @property
    def splits_tensors(self) -> bool:
        """Whether the model can be trained with tensor parallelism."""
        return not (self.torch or self.jax) and self.inventory.splits_tensors

    @property
    def calls(self) -> dict[str, Call]:
        """The calls of the experiment's functions that the run names, by section."""
        passed = {
            "optimizer": ("the optimizer", *self.traits.optimizer_parameters),
            "schedule": ("the schedule", "step", "steps"),
            "data.transform": ("the transform", "row", "rng"),
            "loss": ("the loss", "outputs"),
            "jax": ("the model", "shape", "key"),
        }
        named = (path for path in passed if self.get(f"{path}.function"))
        calls = {path: Call.of_section(self.get(path), *passed[path]) for path in named}
        return calls | self.objective_settings.calls

    @property
    def components(self) -> list[str]:
        """The `MODULE:NAME` of each class and function that the run's settings name."""
        classes = [section.component for section in (self.torch, self.objective) if section]
        return [*classes, *(call.function for call in self.calls.values())]

    @property
    def is_exported(self) -> bool:
        return not (self.benchmark or self.model.is_custom)

    @property
    def is_exported_on_cpu(self) -> bool:
        return self.is_exported and self.checkpoints.export_on == "cpu"

    @property
    def milestones(self) -> list[int]:
        """The steps that are evaluated and whose checkpoints stay, whatever else is asked."""
        return self.schedule.milestones(self.train.total_steps, self.train.tokens_per_step)

    def lr_at(self, step: int) -> float:
        steps = self.train.total_steps
        if self.schedule.function:
            return self.optimizer.lr * own_share(self.schedule, step, steps)
        return self.optimizer.lr * self.schedule.share(step, steps, self.train.tokens_per_step)

    @property
    def label(self) -> str:
        return f"{self.name}-{self.suffix}" if self.suffix else self.name


def sweep(base: Run, grid: Mapping[str, Iterable[object]]) -> list[Run]:
    """Return one run for each combination of values, named after those values.

    `sweep(run, {"optimizer.lr": [5e-4, 1e-3]})` gives `NAME-lr5e-4` and `NAME-lr1e-3`.
    """
    axes = []
    for path, values in grid.items():
        listed = (
            list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
        )
        if not listed:
            raise InputError(f"The sweep over {path} needs a list of values, not {brief(values)}.")
        axes.append([(path, value, value_tag(path, value, n)) for n, value in enumerate(listed)])
    return [
        base.override(
            {path: value for path, value, _ in point}
            | {"name": "-".join([base.name, *(tag for _, _, tag in point)])}
        )
        for point in itertools.product(*axes)
    ]


def value_tag(path: str, value: object, position: int) -> str:
    """Return the part of a name that tells a setting's value, or else its position in a list."""
    field = path.rsplit(".", 1)[-1]
    if isinstance(value, float) and 0 < value < 0.1:
        mantissa, exponent = f"{value:.11e}".split("e")
        return f"{field}{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{field}{value}"
    if NAME.fullmatch(str(value)):
        return f"{field}={str(value).lower()}"
    return f"{field}{position}"


def parse_overrides(assignments: Iterable[str]) -> dict[str, object]:
    """Parse `PATH=VALUE` texts for `Run.override`, reading each value as its setting's type."""
    changes: dict[str, object] = {}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        # A function's parameters keep their letter case.
        section, *option = re.split(
            r"(?i)(?<=\.options\.)", path.strip().replace("-", "_"), maxsplit=1
        )
        path = "".join([section.lower(), *option])
        path = path.lower() if path.startswith("torch.") else path
        if not equals:
            raise InputError(
                f"--set takes PATH=VALUE, as in optimizer.lr=1e-3, not {brief(assignment)}."
            )
        kind = Run.type_at(path)
        value = kind.parse(text)
        if path.startswith("model.config."):
            with contextlib.suppress(ValueError):  # Else it is text.
                value = json.loads(value)
        if issubclass(kind.base, Spec) and not kind.base.shorthand and value is not None:
            inner = ", ".join(f"{path}.{name}" for name in kind.base.field_types())
            raise InputError(f"{path} is a section. Choose from: {inner}.")
        if kind.base in (int, float) and isinstance(value, str) and "," in value:
            raise InputError(
                f"{path} must be a number with no comma, not {brief(value)}. For several runs, "
                "list the values in `pf.sweep` in launch.py."
            )
        if changes.setdefault(path, value) is not value and changes[path] != value:
            raise InputError(f"{path} is set twice, to {changes[path]} and {value}. Keep one.")
    return changes
