"""Where runs live: records, metrics, checkpoints and claims, on any fsspec location."""
