"""One report from those of many nodes."""
