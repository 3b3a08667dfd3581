"""GPU work: one record type, its sources, and one way to attribute it."""
