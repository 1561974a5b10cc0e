"""The command line: each command's arguments, and what it prints."""
