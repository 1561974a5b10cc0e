"""Simulated nodes behind the GPU protocol, with ground truth for tests and benchmarks."""
