"""The objectives of training. Each folder holds one objective's settings, batches and loss."""
