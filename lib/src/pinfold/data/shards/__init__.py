"""Doing work once for each part of a source, and caching the result by content."""
