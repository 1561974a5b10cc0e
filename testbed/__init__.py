"""What the tests and the benchmarks both build on, so that neither imports the other. It is not installed."""
