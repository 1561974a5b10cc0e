"""What the benchmarks of a running daemon share: work for a GPU, and measures of a process."""
