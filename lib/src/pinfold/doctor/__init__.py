"""Proving a machine's accelerators. Its entry needs nothing but Python, and each check its own."""
