"""Synthetic kernels that each load one part of a GPU."""
