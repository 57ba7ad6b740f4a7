"""The back end for Iris clusters."""
