"""Finding, without running anything, what would keep an experiment from reproducing."""
