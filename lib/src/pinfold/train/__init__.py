"""The worker. Only this package and `export` import JAX, Levanter, torch or transformers."""
