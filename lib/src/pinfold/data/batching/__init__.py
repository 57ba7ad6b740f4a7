"""Packing tokens into rows, and the order in which training reads the rows."""
