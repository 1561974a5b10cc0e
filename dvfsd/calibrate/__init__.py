"""Synthetic kernels, clock sweeps, and fitting a profile: a card's curves of power and time by clock."""
