"""`tune`: searches for the fastest way to run a model that keeps its accuracy."""
