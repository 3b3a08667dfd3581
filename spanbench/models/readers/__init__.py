"""One module for each family of model files: what a file takes, and loading it safely."""
