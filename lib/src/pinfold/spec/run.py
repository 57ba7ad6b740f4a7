"""A whole run, and the builders that make many from one."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Literal

from pinfold.spec.base import Spec
from pinfold.spec.components import OBJECTIVES, TRAITS, EngineTraits
from pinfold.spec.data import Data, Source
from pinfold.spec.dpo import Dpo, Lora
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.execution import Checkpoints, Execution
from pinfold.spec.model import Transformer, divisors
from pinfold.spec.node import NAME, Node, check_name
from pinfold.spec.optimizer import AdamW, Divergence, Optimizer
from pinfold.spec.schedule import Schedule
from pinfold.spec.task import Torch
from pinfold.spec.training import Training

Scale = Literal["smoke", "laptop", "full"]
_OTHER_LOCATIONS = ("data.tokenizer", "model.weights", "dpo.reference", "train.init.run")
_UNUSED = {
    "does not apply to DPO": "data.mixture train.tokens train.count_padding train.z_loss "
    "schedule.warmup_tokens schedule.restarts",
    "needs DPO": "execution.live_reference",
    "does not apply to torch": "dpo objective model.weights data.tasks train.count_padding "
    "train.z_loss optimizer.skip_outliers execution.attention execution.mesh.tensor",
    "needs torch": "execution.compile execution.loader_workers execution.capture_step",
    "does not apply to raw data": "model.vocab_size data.texts data.chat_template data.packing "
    "data.long_documents data.max_unknown data.allow_overlap",
    "needs a model that is exported": "checkpoints.export_every",
}
"""Settings that must keep their defaults, by why."""


class Rung(Spec):
    """A run's place in a ladder. Like its name, these are labels, and not in the id."""

    section = "rung"

    ladder: str
    size: str


class Run(Node):
    suffix: str | None = None
    """In the id: gives a probe a folder of its own, apart from the run that it copies."""
    rung: Rung | None = None
    benchmark: Literal["steps"] | None = None
    """Only time the steps: no checkpoint, evaluation or export. The verb `benchmark` sets it."""
    model: Transformer
    optimizer: AdamW | Optimizer
    schedule: Schedule = Schedule()
    data: Data
    train: Training
    objective: str | None = None
    """The name of one in `OBJECTIVES`. Default: `dpo` if that section is set, else `lm`."""
    dpo: Dpo | None = None
    torch: Torch | None = None
    """Train the experiment's own model with torch, in place of Levanter's."""
    divergence: Divergence = Divergence()
    checkpoints: Checkpoints = Checkpoints()
    execution: Execution = Execution()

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
        if not self.torch and (self.model.is_custom or self.data.train.raw):
            raise InputError("A custom model, or raw data, needs torch.task.")
        if self.objective_name not in OBJECTIVES:
            choices = list_choices(self.objective_name, OBJECTIVES)
            raise InputError(f"objective cannot be {brief(self.objective)}. {choices}")
        if (self.objective_name == "dpo") != bool(self.dpo):
            raise InputError("The objective dpo and the section dpo go together. Unset objective.")
        self._check_unused()
        self._check_sources()
        if self.dpo and self.dpo.holdout and self.data.validation:
            raise InputError("Give only one of data.validation and dpo.holdout; set one to none.")
        if self.data.mixture and self.train.epochs:
            raise InputError("A mixture has no epochs. Give train.steps or train.tokens.")

    def _check_unused(self) -> None:
        reasons = [
            "does not apply to DPO" if self.dpo else "needs DPO",
            "does not apply to torch" if self.torch else "needs torch",
            *(["does not apply to raw data"] if self.data.train.raw else []),
            *(["needs a model that is exported"] if self.model.is_custom else []),
        ]
        for why in reasons:
            for path in _UNUSED[why].split():
                section, _, name = path.rpartition(".")
                if self.get(path) != getattr(
                    type(self.get(section) if section else self), name, None
                ):
                    raise InputError(f"{path} {why}. Unset it.")

    def _check_sources(self) -> None:
        """Text, pairs and tasks each have settings that mean nothing to the others."""
        for split, source in self.data.sources.items():
            is_pairs = bool(self.dpo) and split in ("train", "validation")
            is_text = not (is_pairs or source.raw or split.startswith("tasks."))
            unused = (["column", "text_unit", "tokens", "max_tokens"] if not is_text else []) + (
                ["pairs"] if not is_pairs else []
            )
            unused += ["ignore"] if is_text or source.raw else []
            for name in (name for name in unused if source.get(name) != getattr(Source, name)):
                raise InputError(f"data.{split}.{name} would be ignored for such data. Unset it.")
        for name in ("packing", "long_documents", "max_unknown"):
            if self.dpo and not self.data.texts and self.data.get(name) != getattr(Data, name):
                raise InputError(f"data.{name} is for text, and not for pairs: see dpo.long_pairs.")

    @property
    def locations(self) -> dict[str, str]:
        settings = [*(f"data.{split}.path" for split in self.data.sources), *_OTHER_LOCATIONS]
        settings += [f"torch.inputs.{name}" for name in self.get("torch.inputs") or {}]
        return {setting: self.get(setting) for setting in settings if self.get(setting)}

    @property
    def sources(self) -> dict[str, Source]:
        """By setting."""
        return {f"data.{split}": source for split, source in self.data.sources.items()}

    @property
    def trained_parameters(self) -> int:
        return self.lora.parameters(self.model) if self.lora else self.parameters

    @property
    def lora(self) -> Lora | None:
        return self.dpo.lora if self.dpo else None

    @property
    def objective_name(self) -> str:
        return self.objective or ("dpo" if self.dpo else "lm")

    @property
    def parameters(self) -> int:
        return self.torch.load().parameters(self) if self.torch else self.model.parameters

    @property
    def non_embedding_parameters(self) -> int:
        return self.parameters if self.model.is_custom else self.model.non_embedding_parameters

    @property
    def flops_per_token(self) -> int:
        if self.torch:
            return self.torch.load().flops_per_token(self)
        return self.model.flops_per_token(self.train.seq_len)

    @property
    def engine(self) -> str:
        return "torch" if self.torch else "levanter"

    @property
    def traits(self) -> EngineTraits:
        return TRAITS[self.engine]

    @property
    def components(self) -> list[str]:
        """The code that its settings name."""
        return list(filter(None, map(self.get, ("torch.task", "optimizer.function"))))

    @property
    def is_exported(self) -> bool:
        return not (self.benchmark or self.model.is_custom)

    @property
    def milestones(self) -> list[int]:
        """The steps that are evaluated and whose checkpoints stay, whatever else is asked."""
        return self.schedule.milestones(self.train.total_steps, self.train.tokens_per_step)

    def lr_at(self, step: int) -> float:
        share = self.schedule.share(step, self.train.total_steps, self.train.tokens_per_step)
        return self.optimizer.lr * share

    @property
    def label(self) -> str:
        return f"{self.name}-{self.suffix}" if self.suffix else self.name


def sweep(base: Run, grid: Mapping[str, Iterable[object]]) -> list[Run]:
    """One run for each combination of values, named after them.

    `sweep(run, {"optimizer.lr": [5e-4, 1e-3]})` gives `NAME-lr5e-4` and `NAME-lr1e-3`.
    """
    axes = []
    for path, values in grid.items():
        listed = (
            list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
        )
        if not listed:
            raise InputError(f"The sweep over {path} needs a list of values, not {brief(values)}.")
        axes.append([(path, value, _tag(path, value, n)) for n, value in enumerate(listed)])
    return [
        base.override(
            {path: value for path, value, _ in point}
            | {"name": "-".join([base.name, *(tag for _, _, tag in point)])}
        )
        for point in itertools.product(*axes)
    ]


def _tag(path: str, value: object, position: int) -> str:
    field = path.rsplit(".", 1)[-1]
    if isinstance(value, float) and 0 < value < 0.1:
        mantissa, exponent = f"{value:.11e}".split("e")
        return f"{field}{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{field}{value}"
    if NAME.fullmatch(str(value)):
        return f"{field}={str(value).lower()}"
    return f"{field}{position}"


def is_location(setting: str) -> bool:
    """Whether text given for this setting is a path."""
    section = Run.kind_at(setting).base
    if issubclass(section, Spec):
        return section.shorthand is not None
    return setting in _OTHER_LOCATIONS or setting.endswith(".path") or "torch.inputs." in setting


def parse_overrides(assignments: Iterable[str]) -> dict[str, object]:
    """`PATH=VALUE` texts as the argument of `Run.override`, each read as its setting's type."""
    changes: dict[str, object] = {}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        path = path.strip().lower().replace("-", "_")
        if not equals:
            raise InputError(
                f"--set takes PATH=VALUE, as in optimizer.lr=1e-3, not {brief(assignment)}."
            )
        kind = Run.kind_at(path)
        value = kind.parse(text)
        if issubclass(kind.base, Spec) and not kind.base.shorthand and value is not None:
            inner = ", ".join(f"{path}.{name}" for name in kind.base.kinds())
            raise InputError(f"{path} is a section. Choose from: {inner}.")
        if kind.base in (int, float) and isinstance(value, str) and "," in value:
            raise InputError(
                f"{path} must be a number with no comma, not {brief(value)}. For several runs, "
                "list the values in `pf.sweep` in launch.py."
            )
        if changes.setdefault(path, value) is not value and changes[path] != value:
            raise InputError(f"{path} is set twice, to {changes[path]} and {value}. Keep one.")
    return changes
