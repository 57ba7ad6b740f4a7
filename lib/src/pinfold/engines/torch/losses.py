"""The loss of each token, with the logits of only some of them at a time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from pinfold.objectives.arrays import Ops

TORCH_OPS = Ops(
    exp=torch.exp,
    log=torch.log,
    sigmoid=torch.sigmoid,
    log_sigmoid=torch.nn.functional.logsigmoid,
    softplus=torch.nn.functional.softplus,
    where=torch.where,
    clip=torch.clip,
    stop_gradient=torch.Tensor.detach,
)


def token_losses(logits: Any, targets: Any) -> tuple[Any, Any]:
    """Return each token's cross-entropy, and the log-sum-exp of its logits."""
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return losses, losses + logits.gather(1, targets[:, None])[:, 0]


def fused_losses(
    head: Any,
    hidden: Any,
    targets: Any,
    tokens_at_once: int,
    is_compiled: bool,
    function: Callable[[Any, Any], tuple[Any, Any]] = token_losses,
) -> tuple[Any, Any]:
    """Compute a function of the logits from the head's inputs, one block of tokens at a time.

    The backward pass computes each block's logits again.
    """
    is_usual = function is token_losses
    block = (
        _compiled() if is_compiled and is_usual else functools.partial(_block, function=function)
    )
    if len(targets) <= tokens_at_once:
        return block(head.weight, head.bias, hidden, targets)
    parts = zip(hidden.split(tokens_at_once), targets.split(tokens_at_once), strict=True)
    results = [
        checkpoint(block, head.weight, head.bias, *part, use_reentrant=False) for part in parts
    ]
    losses, totals = map(torch.cat, zip(*results, strict=True))
    return losses, totals


def _block(
    weight: Any,
    bias: Any,
    hidden: Any,
    targets: Any,
    function: Callable[[Any, Any], tuple[Any, Any]] = token_losses,
) -> tuple[Any, Any]:
    return function(torch.nn.functional.linear(hidden, weight, bias).float(), targets)


@functools.cache
def _compiled() -> Callable[..., tuple[Any, Any]]:
    compiled: Callable[..., tuple[Any, Any]] = torch.compile(_block, dynamic=True)
    return compiled
