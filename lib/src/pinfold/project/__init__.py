"""What holds an experiment still: its pin, its lock, and the identity of its runs."""
