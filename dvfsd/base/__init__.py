"""What every other package may use: errors, paths, time limits and readers of files."""
