"""NumPy's functions for an objective's metrics, which are computed on the host."""

import numpy as np

from pinfold.objectives.arrays import Ops

NUMPY_OPS = Ops(
    exp=np.exp,
    log=np.log,
    sigmoid=lambda values: np.exp(-np.logaddexp(0, -values)),
    log_sigmoid=lambda values: -np.logaddexp(0, -values),
    softplus=lambda values: np.logaddexp(0, values),
    where=np.where,
    clip=np.clip,
    stop_gradient=lambda values: values,
)
