"""Spans: recorded as integers while the clock runs, built into a tree afterwards."""
