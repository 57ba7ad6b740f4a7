"""The git revision of the harness that an experiment pins, and moving it."""
