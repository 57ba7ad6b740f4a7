"""Whether a run can work where it is sent, answered without JAX."""
