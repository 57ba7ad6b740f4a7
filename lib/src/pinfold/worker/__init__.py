"""What every job does, whatever its node: claim it, join its ranks, log, and say how it ended."""
