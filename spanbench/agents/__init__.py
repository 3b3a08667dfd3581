"""One agent per framework: load a model, predict."""
