"""Detecting a step whose loss or gradient norm is far above recent ones, by Levanter's rule."""

from typing import Any

import torch

_DEVIATIONS, _LEAST_DEVIATION = 6, 1e-6


class Outliers:
    def __init__(self, window: int, device: Any) -> None:
        self.state = {
            "recent": torch.zeros(window, 2, device=device),
            "seen": torch.zeros((), dtype=torch.int64, device=device),
        }
        """The recent values and their count, as tensors that a checkpoint can fill in place."""

    def observe(self, loss_and_norm: Any, is_ignored: Any = None) -> Any:
        """Return whether this step is an outlier. It joins the recent steps unless it is ignored.

        All of this is done on the device, so that the host need not wait for the step.
        """
        recent, seen, values = self.state["recent"], self.state["seen"], loss_and_norm.float()
        slots = torch.arange(len(recent), device=recent.device)[:, None]
        is_filled, count = slots < seen, seen.clamp(1, len(recent))
        mean = recent.where(is_filled, 0).sum(0) / count
        deviation = ((recent - mean).where(is_filled, 0).square().sum(0) / count).sqrt()
        limits = mean + _DEVIATIONS * deviation.clamp(min=_LEAST_DEVIATION)
        is_outlier = (seen >= max(2, len(recent) // 2)) & ~(values <= limits).all()
        joins = torch.ones_like(is_outlier) if is_ignored is None else ~is_ignored
        recent.copy_(values.where(joins & (slots == seen % len(recent)), recent))
        seen += joins
        return is_outlier
