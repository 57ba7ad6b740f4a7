"""Pretrained weights, trials of a model's shape, and export in Hugging Face format."""
