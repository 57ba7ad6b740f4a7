"""Building an artifact, by calling a function of the experiment."""
