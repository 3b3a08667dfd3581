"""The parts of the `tail` view, which says why the slowest queries are slow."""
