"""Supervised fine-tuning: predicting the replies of packed chats."""
