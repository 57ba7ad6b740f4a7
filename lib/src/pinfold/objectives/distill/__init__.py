"""Distillation: training a model to predict what a teacher predicts."""
