"""Situations that dvfsd is judged in. Each case runs one, and returns its figures beside their targets."""
