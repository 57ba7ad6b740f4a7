"""Reinforcement learning: making the samples that earn a high reward likelier."""
