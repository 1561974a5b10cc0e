"""From a process to its Slurm job, pod or process tree."""
