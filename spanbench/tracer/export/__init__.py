"""Stored traces on their way out: to a collector, or to a file."""
