"""Latency targets on a modelled inference server."""
