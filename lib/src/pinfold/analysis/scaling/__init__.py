"""Scaling laws: points from a store or a CSV file, the fit, and what follows from it."""
