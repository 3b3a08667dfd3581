"""Samples in, response bytes out."""
