"""Planning an evaluation or a benchmark, and checking its sets before its job starts."""
