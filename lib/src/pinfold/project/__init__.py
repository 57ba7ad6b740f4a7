"""What keeps an experiment reproducible: its pin, its lock, and the ids of its runs."""
