"""The sections of a run that name a function of the experiment."""

from pinfold.spec.declarations import Function


class Transform(Function):
    """A `function(row, rng)` that may change the tokens and loss weights of each training row."""

    section = "data.transform"


class Loss(Function):
    """A `function(outputs)` that returns metrics by name. Its `loss` is added to the run's loss."""

    section = "loss"


class Jax(Function):
    """A `function(shape, key)` that returns the model that Levanter trains."""

    section = "jax"
