"""Giving each node of a graph its id, once its inputs have been made."""
