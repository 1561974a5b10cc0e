"""What Slurm says of a job, read in its prolog and epilog."""
