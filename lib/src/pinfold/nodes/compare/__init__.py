"""Comparing a candidate with a baseline over paired seeds."""
