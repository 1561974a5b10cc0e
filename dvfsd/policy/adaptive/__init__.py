"""Policy `adaptive`, which measures what a cap costs each job. Start with `law.py`."""
