"""The sections of a run that name a function of the experiment."""

from pinfold.spec.declarations import Function


class Transform(Function):
    """`function(row, rng)` may change the tokens and the loss weights of each training row."""

    section = "data.transform"


class Loss(Function):
    """`function(outputs)` returns metrics by name. The one named `loss` is added to the loss."""

    section = "loss"


class Jax(Function):
    """`function(shape, key)` returns the model that Levanter trains."""

    section = "jax"
