"""The hardware boundary: one protocol, with NVML and recorded traces behind it."""
