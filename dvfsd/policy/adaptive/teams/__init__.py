"""What only a job on several GPUs needs: who waits for whom, and how its nodes agree without talking."""
