"""Locked packages as files: finding them, keeping a copy, and installing them by hash."""
