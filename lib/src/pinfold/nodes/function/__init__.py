"""Artifacts: folders that a function fills."""
