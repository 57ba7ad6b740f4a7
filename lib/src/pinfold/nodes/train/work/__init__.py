"""Training a run, and exporting it."""
