"""The hardware boundary: the protocol that every GPU follows, and NVML behind it."""
