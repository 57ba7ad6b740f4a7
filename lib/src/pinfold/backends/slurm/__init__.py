"""The back end for Slurm clusters."""
