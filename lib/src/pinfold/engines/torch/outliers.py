"""Detecting a step whose loss or gradient norm is far above recent ones, by Levanter's rule."""

import torch

_DEVIATIONS, _LEAST_DEVIATION = 6, 1e-6


class Outliers:
    def __init__(self, window: int) -> None:
        self.state = {"recent": torch.zeros(window, 2), "seen": torch.zeros((), dtype=torch.int64)}
        """The recent values and their count, as tensors that a checkpoint can fill in place."""

    def observe(self, loss: float, grad_norm: float) -> bool:
        """Return whether this step is an outlier. It joins the recent steps either way."""
        recent, seen, values = (
            self.state["recent"],
            int(self.state["seen"]),
            torch.tensor([loss, grad_norm]),
        )
        is_outlier = False
        if seen >= max(2, len(recent) // 2):
            deviation, mean = torch.std_mean(recent[:seen], 0, correction=0)
            limits = mean + _DEVIATIONS * deviation.clamp(min=_LEAST_DEVIATION)
            is_outlier = not (values <= limits).all()
        recent[seen % len(recent)] = values
        self.state["seen"] += 1
        return is_outlier
