"""Results that one experiment publishes by name, for others to read."""
