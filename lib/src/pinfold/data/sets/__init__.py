"""Interpreting rows as chats, preference pairs, questions or prompts."""
