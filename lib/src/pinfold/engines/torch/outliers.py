"""Telling a step that lies far above those before it, by the rule that Levanter has."""

import torch

_DEVIATIONS, _LEAST_DEVIATION = 6, 1e-6


class Outliers:
    def __init__(self, window: int) -> None:
        self.state = {"recent": torch.zeros(window, 2), "seen": torch.zeros((), dtype=torch.int64)}
        """Tensors, so that a checkpoint can fill them in place."""

    def observe(self, loss: float, grad_norm: float) -> bool:
        """Whether this step is one. It counts among the recent ones either way."""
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
