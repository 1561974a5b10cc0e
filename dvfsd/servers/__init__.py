"""Reading the metrics that inference servers publish."""
