"""Reading rows from files in each supported format, and writing them as JSON lines."""
