"""From a pid to its job: the Slurm job or pod that holds it, else the command that launched it."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from msgspec import Struct

from dvfsd.jobs.cgroups import job_in_cgroups
from dvfsd.jobs.records import Job, JobKind

PROC = Path("/proc")
CACHED_PROCESSES = 4096  # This is enough for 64 GPUs with 64 processes on each.
# This is far deeper than any real process tree. It ends the walk of one that changes while it is read.
MAX_ANCESTORS = 64

# These patterns match process names as the kernel keeps them, cut to 15 characters.
SHELLS = re.compile(r"(ba|da|a|z|k|mk|c|tc|fi)?sh")
# Programs whose children have nothing to do with each other.
MANAGERS = re.compile(
    r"systemd|init|supervisord|runsv|s6-supervise|crond?|atd|sshd.*|tmux.*|screen|SCREEN|login"
    r"|jupyter.*|containerd-shim|conmon|xargs|gnome-shell|plasmashell"
)
# Programs that start the ranks of one job, often each through a wrapper script.
RANK_LAUNCHERS = re.compile(
    r"mpirun|mpiexec.*|orterun|orted|prterun|prted|hydra_pmi_proxy|torchrun|pt_elastic|deepspeed|accelerate"
)
STAT_BYTES = 4096  # A stat file is one line of some 50 numbers and a short name.
_STEP_TITLE = re.compile(r"slurmstepd: \[(\d+)\.", re.A)


class Process(Struct, frozen=True):
    pid: int
    parent_pid: int
    start_tick: int  # With the pid, it names one process for as long as the machine is up.
    name: str
    cgroups: str


class Stat(Struct, frozen=True):
    name: str
    zombie: bool
    parent_pid: int
    start_tick: int
    has_terminal: bool


def read_stat(pid: int, proc: Path = PROC) -> Stat:
    # This is read each second for every process on a GPU, and a file object would double the system calls.
    descriptor = os.open(f"{proc}/{pid}/stat", os.O_RDONLY)
    try:
        line = os.read(descriptor, STAT_BYTES)
    finally:
        os.close(descriptor)
    # A process chooses its own name, which may hold spaces and brackets.
    head, _, tail = line.decode(errors="replace").rpartition(")")
    # After the name come the state (0), the parent (1), the terminal (4) and the start time (19).
    fields = tail.split()
    return Stat(head.partition("(")[2], fields[0] == "Z", int(fields[1]), int(fields[19]), fields[4] != "0")


class Identifier:
    """Names the job of a pid, or None for one that does not exist. Threads may share it."""

    def __init__(self, proc: Path = PROC) -> None:
        self._proc = proc
        # Remembering also keeps a rank in its job after its launcher has exited.
        self._remembered = lru_cache(CACHED_PROCESSES)(self._identify)

    def __call__(self, pid: int) -> Job | None:
        try:
            return self._remembered(pid, read_stat(pid, self._proc).start_tick)
        except OSError:
            return None

    def _identify(self, pid: int, start_tick: int) -> Job:
        process = self._process(pid)
        if job := job_in_cgroups(process.cgroups):
            return job
        lineage = self._lineage(process)
        if job := next(filter(None, map(self._slurm_step, lineage)), None):
            return job
        launcher = _launcher(lineage)
        return Job(f"pid-{launcher.pid}-{launcher.start_tick}", JobKind.PROCESS)

    def _lineage(self, process: Process) -> list[Process]:
        """The process, then its ancestors below init, as far as they can be read."""
        lineage = [process]
        while lineage[-1].parent_pid > 1 and len(lineage) <= MAX_ANCESTORS:
            try:
                lineage.append(self._process(lineage[-1].parent_pid))
            except OSError:
                break
        return lineage

    def _slurm_step(self, process: Process) -> Job | None:
        """The job that a slurmstepd process has in its title, for a Slurm that makes no cgroups.

        Any user can give a process that name, so only root's counts.
        """
        if process.name != "slurmstepd" or "\nUid:\t0\t" not in self._read(process.pid, "status"):
            return None
        title = _STEP_TITLE.match(self._read(process.pid, "cmdline"))
        return Job(title[1], JobKind.SLURM) if title else None

    def _process(self, pid: int) -> Process:
        stat = read_stat(pid, self._proc)
        return Process(pid, stat.parent_pid, stat.start_tick, stat.name, self._read(pid, "cgroup"))

    def _read(self, pid: int, file: str) -> str:
        return (self._proc / f"{pid}/{file}").read_bytes().decode(errors="replace")


def _launcher(lineage: Sequence[Process]) -> Process:
    """The command that a shell or service manager started, of which the first process is a part.

    It is the highest ancestor that can be reached without leaving the process's cgroup, and without meeting a
    manager or a shell. The ranks of one parallel job thus get the same launcher, and so the same job.
    """
    own, *ancestors = lineage
    family = list(takewhile(lambda p: p.cgroups == own.cgroups and not MANAGERS.fullmatch(p.name), ancestors))
    # A shell below a launcher of ranks is a wrapper script. Any other shell runs separate commands.
    wrapped = max((depth for depth, p in enumerate(family) if RANK_LAUNCHERS.fullmatch(p.name)), default=0)
    above = takewhile(lambda p: not SHELLS.fullmatch(p.name), family[wrapped:])
    return [own, *above][-1]
