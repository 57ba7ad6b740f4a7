"""Scoring and sampling a trained model, with one protocol for both engines."""
