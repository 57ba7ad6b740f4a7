"""Testing a machine's accelerators. Starting needs only Python, and each check its own packages."""
