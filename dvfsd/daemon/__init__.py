"""The daemon's process: its loop, threads, signals, log and control socket."""
