"""Recorded counters: how a trace is written, and GPUs that play one back."""
