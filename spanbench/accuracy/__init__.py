"""Scorers over LoadGen's accuracy log."""
