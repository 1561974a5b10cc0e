"""Latency targets: the lowest clock that an inference server can bear, and what that clock saves."""
