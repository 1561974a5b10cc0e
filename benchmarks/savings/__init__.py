"""What dvfsd saves and costs, scored against the ground truth of simulated cards."""
