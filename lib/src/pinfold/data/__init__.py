"""From files of text to packed rows of tokens, streamed and cached by content."""
