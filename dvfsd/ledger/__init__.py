"""Energy, baseline and delay by GPU, class and job, and their storage."""
