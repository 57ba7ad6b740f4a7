"""The settings of reinforcement learning: GRPO (Shao et al. 2024) and its variants."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pinfold.objectives.spec import Layout, ObjectiveSettings
from pinfold.spec.declarations import Function
from pinfold.spec.errors import InputError, brief, list_choices
from pinfold.spec.field_types import Count, NonNegative, Positive, Range, Use
from pinfold.spec.signature import Call

Average = Literal["sample", "token", "fixed"]


class Variant(NamedTuple):
    """The settings that come with a loss, unless a run gives its own."""

    clip: float | None
    clip_high: float
    average: Average
    scale_rewards: bool


VARIANTS = {
    "grpo": Variant(0.2, 0.2, "sample", True),
    "dapo": Variant(0.2, 0.28, "token", True),
    "dr_grpo": Variant(0.2, 0.2, "fixed", False),
    "cispo": Variant(None, 5.0, "token", True),
    "gspo": Variant(3e-4, 4e-4, "sample", True),
}
"""The losses that a run can name. A loss of the experiment has DAPO's settings."""


class Reward(Function):
    """A `function(text, row)` that scores what the model has written for a row's prompt."""

    section = "rl.reward"

    weight: float = 1.0
    """The factor on this reward. At 0 it is only logged."""
    per: Literal["sample", "token", "group"] = "sample"
    """What the function scores.

    For `token` it returns a number for each of `text.tokens`. For `group` it takes a list of all
    the texts for one prompt, and returns a number for each.
    """


class Rollout(Function):
    """A generator `function(text, row)` that yields what the model reads between its turns."""

    section = "rl.rollout"


class RlLoss(Function):
    """The loss of each token: one of `VARIANTS`, or `function(tokens)` of the experiment."""

    section = "rl.loss"

    def _check(self) -> None:
        if ":" not in (name := self.function):
            if (plain := name.lower().replace("-", "_")) not in VARIANTS:
                raise InputError(
                    f"rl.loss cannot be {brief(name)}. {list_choices(name, VARIANTS)} For a "
                    "function of your own, write MODULE:NAME."
                )
            object.__setattr__(self, "function", plain)
        super()._check()

    @property
    def component(self) -> str:
        if self.function not in VARIANTS:
            return self.function
        name = self.function if self.function in ("cispo", "gspo") else "clipped"
        return f"pinfold.objectives.rl.losses:{name}"


class Rl(ObjectiveSettings):
    """The settings under which `data.train`, `data.validation` and a batch's rows are prompts."""

    section = "rl"
    objective: ClassVar[str] = "rl"
    layout: ClassVar[Layout] = "tokenwise"
    row_noun = "prompts"
    has_falling_loss = False
    headline_metric = "eval/reward"
    default_evaluations = 5
    scoring_settings = (
        *("rl.holdout", "rl.max_tokens", "rl.temperature", "rl.stop", "rl.chat"),
        *("data.chat_template", "train.seq_len"),
    )
    has_rewards = True
    left_out = dict.fromkeys(
        ("top_p", "top_k", "min_p"),
        "Samples from a truncated distribution bias the gradient. Lower rl.temperature instead.",
    )
    loss_settings = ("rl.loss", "rl.kl", "rl.clip", "rl.average", "rl.scale_rewards")

    reward: Reward | None = None
    rewards: dict[str, Reward] | None = None
    """Several rewards by name, in place of `reward`. They are added by their weights."""
    group_size: Annotated[int, Range(at_least=1, at_most=1024)] = 8
    """The number of samples for each prompt."""
    max_tokens: Count = 256
    """The most tokens in one turn of the model, unless `train.seq_len` is reached first."""
    temperature: Annotated[float, Range(at_least=0.01)] = 1.0
    """The temperature of the policy, both where it samples and where it is trained."""
    stop: tuple[str, ...] = ()
    """Texts that end a turn, beside the model's stop tokens."""
    chat: bool = False
    """Whether to pass a plain-text prompt through the chat template, as a user's turn."""
    rollout: Rollout | None = None
    """The experiment's own rollout, for several turns or tool calls. Default: one turn."""
    loss: RlLoss = RlLoss(function="dapo")
    clip: Annotated[float, Range(above=0, at_most=1)] | None = None
    """How far below 1 the ratio is clipped. Default: the loss's own."""
    clip_high: Positive | None = None
    """How far above 1 the ratio is clipped, or for CISPO its limit. Default: the loss's own."""
    average: Average | None = None
    """How the tokens' losses are averaged. Default: the loss's own way.

    `sample` takes each sample's mean first, `token` weighs all tokens alike, and `fixed` divides
    their sum by the number of samples times `max_tokens`.
    """
    scale_rewards: bool | None = None
    """Whether to divide advantages by their group's deviation. Default: all but Dr. GRPO do."""
    mask_cut: bool = False
    """Whether to leave samples out of the loss if they reached a limit on their tokens."""
    kl: NonNegative = 0.0
    """The weight of the KL divergence from the model that the run starts with."""
    log_kl: bool = True
    """Whether to log that divergence even at a weight of 0. It takes a second model."""
    updates: Annotated[int, Range(at_least=1, at_most=1024)] = 1
    """The number of steps that are taken on each batch of samples."""
    max_gap: Annotated[Positive | None, Use.NOT_IN_ID] = 0.1
    """The largest mean gap between the sampler's and the trainer's log-probability of a token."""
    timeout: Annotated[float, Range(above=0, at_most=86_400), Use.NOT_IN_ID] = 300.0
    """The most seconds for one call of a reward, or one turn of the experiment's rollout."""
    stored_mib: Annotated[NonNegative, Use.NOT_IN_ID] = 256.0
    """The limit on the size of the rollouts that the run's folder keeps."""

    def _check(self) -> None:
        if self.reward and self.rewards:
            raise InputError("Give only one of rl.reward and rl.rewards.")
        if not all(self.stop):
            raise InputError("rl.stop holds an empty text, which would end every sample at once.")
        if self.loss.function == "cispo" and self.clip:
            raise InputError("CISPO limits the ratio only from above. Unset rl.clip.")
        if self.loss.function == "cispo" and (self.clip_high or 1) < 1:
            raise InputError(
                "For CISPO, rl.clip_high is the limit on the ratio itself. Set it to 1 or more."
            )
        if self.kl and not self.log_kl:
            raise InputError("With rl.kl the divergence is always logged. Unset rl.log_kl.")
        is_relative = any(r.weight and r.per != "token" for r in self.named_rewards.values())
        if is_relative and self.group_size == 1:
            raise InputError(
                "A reward counts against the mean of its group, so one sample learns nothing. "
                "Set rl.group_size to 2 or more."
            )

    @classmethod
    def ranked_by(cls, settings: Mapping[str, Any]) -> dict[str, bool]:
        has_reward = any(path.startswith(("rl.reward.", "rl.rewards.")) for path in settings)
        return super().ranked_by(settings) if has_reward else {"eval/teacher_kl": False}

    @classmethod
    def decides_reward(cls, setting: str, metric: str) -> bool:
        name, is_named, _ = metric.partition("/")[2].rpartition("_reward")
        if not is_named:
            return setting.startswith(("rl.reward", "rl.rollout"))
        # One of several rewards is logged before its weight.
        own = f"rl.rewards.{name}."
        return setting.startswith((own, "rl.rollout")) and setting != f"{own}weight"

    @property
    def most_rows_per_example(self) -> int:
        return self.group_size

    @property
    def named_rewards(self) -> dict[str, Reward]:
        """The rewards, by the path of their setting."""
        if self.reward:
            return {"rl.reward": self.reward}
        return {f"rl.rewards.{name}": reward for name, reward in (self.rewards or {}).items()}

    @property
    def variant(self) -> Variant:
        """The settings of the loss, with the run's own in place of the usual ones."""
        usual = VARIANTS.get(self.loss.function, VARIANTS["dapo"])
        given = {name: getattr(self, name) for name in Variant._fields}
        return usual._replace(**{name: value for name, value in given.items() if value is not None})

    @property
    def has_reference(self) -> bool:
        return self.log_kl

    @property
    def steps_per_batch(self) -> int:
        return self.updates

    @property
    def calls(self) -> dict[str, Call]:
        calls = {
            path: Call.of_section(reward, path, "texts" if reward.per == "group" else "text", "row")
            for path, reward in self.named_rewards.items()
        }
        if self.rollout:
            calls["rl.rollout"] = Call.of_section(self.rollout, "rl.rollout", "text", "row")
        return calls | {"rl.loss": Call.of_section(self.loss, "rl.loss", "tokens")}

    def check_run(self, run: Any) -> None:
        if not (run.distill or any(reward.weight for reward in self.named_rewards.values())):
            raise InputError(
                "rl has nothing to learn from. Set rl.reward, with a weight other than 0, or "
                "distill.teacher."
            )
        if run.distill and self.temperature != 1:
            raise InputError(
                "A student is held against its teacher at a temperature of 1. Unset rl.temperature."
            )
        self._refuse_text_settings(run, "Unset it.")

    def unused_settings(self, run: Any) -> Iterator[tuple[str, str]]:
        why = "does not apply to RL"
        yield why, "data.mixture data.max_dropped train.tokens execution.live_reference"
        yield why, "schedule.warmup_tokens schedule.restarts divergence.margin"
