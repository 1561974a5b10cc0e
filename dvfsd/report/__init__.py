"""Reports from the history: what was used, what was saved, and who was slowed."""
