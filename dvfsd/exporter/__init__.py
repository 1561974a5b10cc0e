"""Prometheus metrics from the latest snapshot. A scrape never calls NVML."""
