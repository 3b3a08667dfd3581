"""Counters of the CPU and the GPU, read around each batch."""
