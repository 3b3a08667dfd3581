"""The table of primitives that definitions are written over, once per framework."""
