"""Turning files of text into packed rows of tokens, streamed and cached by content."""
