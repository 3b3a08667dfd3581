"""What is kept on disk: the run folder and the cache."""
