"""From a sweep to a profile."""
