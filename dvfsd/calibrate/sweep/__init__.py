"""Measuring run time and power at each clock."""
