"""Judges the candidates of `tune`: their accuracy, their standing, and where their time goes."""
