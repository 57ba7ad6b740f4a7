"""Turning the nodes that an experiment wants into ids and jobs, and running those jobs."""
