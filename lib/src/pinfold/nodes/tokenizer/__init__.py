"""Tokenizers that are learnt from a source."""
