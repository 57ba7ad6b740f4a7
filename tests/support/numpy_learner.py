"""The NumPy engine with reinforcement learning, for tests of the policy around it."""

import contextlib
import dataclasses

import numpy as np
from numpy_engine import NumpyEngine

from pinfold.engines.tokenwise import Tokenwise
from pinfold.inference.choosing import extend
from pinfold.objectives.numpy_ops import NUMPY_OPS
from pinfold.objectives.tokenwise import Observed, Predictions
from pinfold.store.location import Location


@contextlib.contextmanager
def open_numpy(run, rank_info):
    yield NumpyLearner(run, rank_info)


class NumpyLearner(Tokenwise, NumpyEngine):
    """RL on one rank, for losses in which each token's depends only on its own probability."""

    rank, ranks = 0, 1

    def __init__(self, run, rank_info):
        super().__init__(run, rank_info)
        self._run, self.folder = run, rank_info.folder and Location.parse(rank_info.folder)

    def initialize(self):
        super().initialize()
        self.head += self.embeddings[::-1] / 10
        self._first_head = self.head.copy()

    def evaluate(self, data):
        return self.procedure.validate(data)

    def gather(self, value):
        return [value]

    @contextlib.contextmanager
    def _sampling(self):
        def write(drafts):
            while active := [draft for draft in drafts if not draft.is_done]:
                extend(active, self._hidden([draft.tokens[-1] for draft in active]) @ self.head.T)
            return drafts

        yield write

    def log_probs_of(self, batch, by_reference):
        return self._predict(batch, self._first_head if by_reference else self.head)[0].log_probs

    def add_gradient(self, batch):
        observed, hidden, slopes = self._predict(batch, self.head)
        # A tiny imaginary step gives the derivative of the loss, exact to rounding.
        ops = dataclasses.replace(NUMPY_OPS, stop_gradient=np.real)
        stepped = Predictions(observed.log_probs + 1e-12j, None, batch.columns, None, ops)
        losses = self.procedure.token_losses(stepped) * batch.columns["weights"]
        gradient = (losses.imag[:, None] * 1e12 * slopes).T @ hidden
        self._pending = float(losses.real.sum()), gradient.astype("f4")
        return observed

    def update(self, step):
        return self._apply(*self._pending)

    def _predict(self, batch, head):
        """What is observed, the states, and each log-probability's derivative by the logits."""
        before = np.concatenate([one.tokens[:-1][one.scored[1:]] for one in batch.sequences])
        targets = np.concatenate([one.tokens[one.scored] for one in batch.sequences])
        hidden, temperature = self._hidden(before), self.procedure.temperature
        logits = hidden @ head.T / temperature
        every = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
        chosen = np.eye(len(head))[targets]
        observed = Observed(every[chosen > 0], -(np.exp(every) * every).sum(1))
        return observed, hidden, (chosen - np.exp(every)) / temperature
