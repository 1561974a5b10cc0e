"""Measurements of dvfsd, each run as `python -m benchmarks.NAME`."""
