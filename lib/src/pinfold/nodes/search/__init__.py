"""Searching for the best settings of a node, on a grid that has no ends."""
