"""A loop that an experiment writes itself."""
