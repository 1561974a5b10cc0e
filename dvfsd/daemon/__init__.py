"""The life cycle: the loop, signals, systemd, the control socket and schedules."""
