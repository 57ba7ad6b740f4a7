"""The back end for Kubernetes clusters."""
