"""Reads counters, rejects bad values, classifies the work and measures its progress."""
