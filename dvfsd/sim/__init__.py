"""Simulated nodes behind the GPU protocol, with ground truth. Only the command line imports this."""
