"""Maps: nodes that transform a source's rows, shard by shard."""
