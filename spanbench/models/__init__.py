"""From a model reference to a file that a backend can load."""
