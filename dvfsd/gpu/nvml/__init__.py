"""Real GPUs, through NVIDIA's management library. No other package imports pynvml.

Only `controls` calls a setter.
"""
