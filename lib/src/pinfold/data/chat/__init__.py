"""Rendering a chat with a model's chat template, and finding the replies in the result."""
