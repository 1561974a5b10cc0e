"""Finding processes by their command line."""

from contextlib import suppress
from pathlib import Path


def pids_running(*last_words):
    """As a driver would give them: a process in a nested pid namespace has its pid in this one."""
    ending = "".join(f"{word}\0" for word in last_words).encode()
    pids = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # A process may end at any moment.
            if (folder / "cmdline").read_bytes().endswith(ending):
                pids.append(int(folder.name))
    return pids
