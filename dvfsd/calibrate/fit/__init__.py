"""Fitting a profile, a card's curves of power and time, to a sweep of runs at several clocks."""
