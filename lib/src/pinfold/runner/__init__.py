"""The small program in which a function runs, apart from its worker."""
