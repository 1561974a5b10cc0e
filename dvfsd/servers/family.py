"""Which processes are a server's own, where its job may run other work too.

A rank is one of the processes that a launcher such as mpirun starts side by side.
"""

from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from dvfsd.jobs.identify import MAX_ANCESTORS, PROC, RANK_LAUNCHERS, read_stat


def family_among(pids: Set[int], listener_pid: int, proc: Path = PROC) -> frozenset[int]:
    """Those of the pids that are the listening process, or were started by it.

    If it is one rank of several, the other ranks count too.
    """
    head_pid = listener_pid
    with suppress(OSError):
        parent_pid = read_stat(listener_pid, proc).parent_pid
        if RANK_LAUNCHERS.fullmatch(read_stat(parent_pid, proc).name):
            head_pid = parent_pid
    return frozenset(pid for pid in pids if _descends(pid, head_pid, proc))


def _descends(pid: int, head_pid: int, proc: Path) -> bool:
    with suppress(OSError):  # It has exited, or the top of the tree is reached.
        for _ in range(MAX_ANCESTORS):
            if pid == head_pid:
                return True
            pid = read_stat(pid, proc).parent_pid
    return False
