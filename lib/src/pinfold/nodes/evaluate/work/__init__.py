"""Scoring a trained model on an evaluation's sets."""
