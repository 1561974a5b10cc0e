"""Synthetic kernels, clock sweeps, and fitting a profile."""
