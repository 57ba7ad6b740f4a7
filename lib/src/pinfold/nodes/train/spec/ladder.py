"""A ladder: one recipe at several sizes, as ordinary runs."""

import math
from collections.abc import Callable, Iterable, Mapping

from pinfold.nodes.train.spec import rules
from pinfold.nodes.train.spec.run import Run, Rung
from pinfold.spec.base import Spec
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import Count
from pinfold.spec.model import Dimension


class Size(Spec):
    """One model size in a ladder."""

    label: str
    """A name for people, as in `190M`. The exact count is `model.non_embedding_parameters`."""
    width: Dimension
    layers: Dimension
    heads: Dimension
    mlp_width: Dimension | None = None
    """The MLP's hidden width. Default: four times the width."""
    microbatch_tokens: Count | None = None
    """The tokens that one device takes at once. If set, the rule picks devices and accumulation."""
    min_devices: Count = 8


Rule = Callable[[Run, Size], Mapping[str, object]]
"""A function that takes a run with its size's model, and returns the settings to override."""


def ladder(base: Run, sizes: Iterable[Size], *rules: Rule) -> list[Run]:
    """Return one run for each size, named `NAME-LABEL`.

    The rules apply in turn. With none given, `wsds_rule()` applies.
    """
    runs = []
    for size in sizes:
        run = base.override(
            {
                "name": f"{base.name}-{size.label}",
                "rung": Rung(ladder=base.name, size=size.label),
                **{f"model.{name}": size.get(name) for name in ("width", "layers", "heads")},
                "model.mlp_width": size.mlp_width or 4 * size.width,
            }
        )
        try:
            for rule in rules or [wsds_rule()]:
                run = run.override(rule(run, size))
        except InputError as error:
            raise InputError(f"{run.name}: {error}") from None
        runs.append(run)
    return runs


def wsds_rule(
    multiple: float = 4,
    max_devices: int = 64,
    first_multiple: float = 0.5,
    batch_tokens: Callable[[int], int] = rules.batch_tokens,
    learning_rate: Callable[[int], float] = rules.learning_rate,
) -> Rule:
    """Return OLMo 3's rule for a rung's batch, learning rate, schedule and length.

    Periods end at `first_multiple` times Chinchilla's tokens, and at each doubling of that.
    """
    doublings = math.log2(multiple / first_multiple) if multiple >= first_multiple > 0 else -1.0
    if doublings < 0 or not doublings.is_integer():
        choices = ", ".join(f"{first_multiple * 2**n:g}" for n in range(5))
        raise InputError(
            f"The Chinchilla multiple cannot be {multiple:g}. Choose from: {choices}, ..."
        )

    def rule(run: Run, size: Size) -> dict[str, object]:
        parameters, length = run.model.non_embedding_parameters, run.train.seq_len
        rows = max(1, round(batch_tokens(parameters) / length))
        placement: dict[str, object] = {}
        if size.microbatch_tokens:
            microbatch = max(1, min(rows, size.microbatch_tokens // length))
            batching = rules.batching(
                max(microbatch * length, batch_tokens(parameters)),
                microbatch * length,
                size.min_devices,
                max_devices,
            )
            rows = batching.tokens // length
            placement = {"execution.devices": batching.devices, "execution.microbatch": microbatch}
        multiples = (first_multiple * 2**n for n in range(int(doublings) + 1))
        steps = [round(rules.chinchilla_tokens(parameters, c) / (rows * length)) for c in multiples]
        *restarts, tokens = (max(1, count) * rows * length for count in steps)
        return placement | {
            "optimizer.lr": learning_rate(parameters),
            "schedule.shape": "wsds",
            "schedule.warmup_tokens": rules.warmup_tokens(parameters),
            "schedule.restarts": restarts,
            "train.batch_size": rows,
            "train.tokens": tokens,
        }

    return rule
