"""Sharing a power budget among GPUs, and what that costs their jobs."""
