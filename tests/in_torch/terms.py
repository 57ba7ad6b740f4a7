def penalty(outputs):
    """A loss term on every trained parameter, wherever it is sharded."""
    return {"loss": 0.01 * sum((tensor**2).sum() for tensor in outputs.parameters.values())}
