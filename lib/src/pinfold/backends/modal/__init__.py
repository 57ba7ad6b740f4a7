"""The back end for Modal."""
