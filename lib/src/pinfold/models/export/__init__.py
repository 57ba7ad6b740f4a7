"""Hugging Face exports, and the checks that make one count."""
