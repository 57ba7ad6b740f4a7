"""Runtimes that drive an inference server, which they start and stop on loopback."""
