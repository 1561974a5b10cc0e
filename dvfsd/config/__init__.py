"""The files that operators write: the configuration and profiles."""
