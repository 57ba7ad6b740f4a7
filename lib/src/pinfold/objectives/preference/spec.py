"""The settings of preference tuning: DPO (Rafailov et al. 2023), or another loss on pairs."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pinfold.objectives.spec import Layout, ObjectiveSettings
from pinfold.spec.declarations import Function
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.field_types import Positive, Use
from pinfold.spec.paths import check_path
from pinfold.spec.signature import Call

LOSSES = ("dpo", "ipo", "simpo")
"""The functions in `losses.py` that a run can name."""


class PairLoss(Function):
    """The loss of each preference pair: one of `LOSSES`, or `function(pairs)` of the experiment."""

    section = "dpo.loss"
    alternatives = (("function", "options", "inputs", "reference_free"),)

    reference_free: bool | None = None
    """Whether the loss does without a reference model, so that none is run. Default: only SimPO."""

    def _check(self) -> None:
        name = self.function
        if ":" not in name:
            if name.lower() not in LOSSES:
                raise InputError(
                    f"dpo.loss cannot be {brief(name)}. {list_choices(name, LOSSES)} For a "
                    "function of your own, write MODULE:NAME."
                )
            object.__setattr__(self, "function", name.lower())
            if self.reference_free not in (None, self.function == "simpo"):
                raise InputError("dpo.loss.reference_free is for a loss of your own. Unset it.")
        super()._check()

    @property
    def component(self) -> str:
        is_named = self.function in LOSSES
        return (
            f"pinfold.objectives.preference.losses:{self.function}" if is_named else self.function
        )

    @property
    def uses_reference(self) -> bool:
        return not (self.reference_free or self.function == "simpo")


class Dpo(ObjectiveSettings):
    """The settings under which `data.train`, `data.validation` and a batch's rows are pairs."""

    section = "dpo"
    objective: ClassVar[str] = "dpo"
    layout: ClassVar[Layout] = "sequences"
    replies_per_example: ClassVar[int] = 2
    row_noun = "pairs"
    headline_metric = "eval/dpo_accuracy"
    default_evaluations = 5
    metric_prefix = "dpo_"
    scoring_settings = (
        *("dpo.holdout", "dpo.one_per_prompt", "dpo.loss.reference_free"),
        *("data.chat_template", "train.seq_len"),
    )
    loss_settings = ("dpo.beta", "dpo.loss.function", "dpo.loss.options", "objective")

    beta: Positive = 0.1
    loss: Annotated[PairLoss | None, Use.IN_ID_IF_SET] = None
    """The loss of each pair. Default: DPO's."""
    reference: Annotated[str | None, Use.MODEL] = None
    """The reference model's weights, in the model's shape, for a run without LoRA.

    Default: the weights that the run starts with.
    """
    one_per_prompt: bool = False
    """Whether to validate on only the first pair of each prompt."""
    long_pairs: Literal["drop", "refuse"] = "drop"
    """What to do with a pair that has a transcript of more than `train.seq_len` tokens."""

    def _check(self) -> None:
        if self.reference is None:
            return
        check_path(self.reference, "dpo.reference")
        if self.loss and not self.has_reference:
            raise InputError(
                f"The loss {self.loss.function} uses no reference model. Unset dpo.reference."
            )

    @property
    def has_reference(self) -> bool:
        return not self.loss or self.loss.uses_reference

    @property
    def reference_weights(self) -> str | None:
        return self.reference

    @property
    def calls(self) -> dict[str, Call]:
        return {"dpo.loss": Call.of_section(self.loss, "dpo.loss", "pairs")} if self.loss else {}

    @property
    def row_settings(self) -> dict[str, object]:
        pair_settings = {"one_per_prompt": self.one_per_prompt, "long_pairs": self.long_pairs}
        return super().row_settings | pair_settings

    @property
    def refusing_setting(self) -> str | None:
        return "dpo.long_pairs" if self.long_pairs == "refuse" else None

    def check_run(self, run: Any) -> None:
        if self.reference and run.adapter:
            raise InputError(
                "With LoRA, the reference is the model that the run starts with. Set either "
                f"dpo.reference or {run.adapter_setting} to none."
            )
        if run.train.precision == "float8":
            raise InputError(
                "float8 is for next-token training, and not for DPO. Set train.precision=bfloat16."
            )
        self._refuse_text_settings(run, "See dpo.long_pairs.")

    def unused_settings(self, run: Any) -> Iterator[tuple[str, str]]:
        yield from super().unused_settings(run)
        why = "does not apply to DPO"
        yield why, "data.mixture data.transform train.tokens train.z_loss"
        yield why, "train.count_padding schedule.warmup_tokens schedule.restarts"
        if run.engine_name != "torch":
            yield f"{why} on Levanter", "execution.reduce_once execution.loss_kernel"
        if run.torch:
            yield "does not apply to torch.task, which has its own model and loss", "dpo"
        if run.jax:
            yield "does not apply to jax.function, which builds its own model", "dpo.reference"
