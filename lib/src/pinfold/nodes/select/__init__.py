"""Selecting the best of several nodes by a metric."""
