"""Planning a training run, and checking it before its job starts."""
