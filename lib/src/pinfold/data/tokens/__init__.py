"""Tokenizers, and the token files that they make of text, chats and questions."""
