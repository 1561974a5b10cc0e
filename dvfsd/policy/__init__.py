"""The choice of clocks, each with a reason in plain words. No I/O and no clock of its own."""
