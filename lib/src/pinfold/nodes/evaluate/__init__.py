"""Evaluations of a trained model, and the benchmarks that they read."""
