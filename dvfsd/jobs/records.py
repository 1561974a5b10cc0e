"""What tells one job from another."""

from enum import Enum

from msgspec import Struct


class JobKind(str, Enum):
    SLURM = "slurm"
    POD = "pod"
    PROCESS = "process"


class Job(Struct, frozen=True):
    id: str  # Unique on the node, across kinds. A Slurm job's is the same on every node.
    kind: JobKind


class Run(Struct, frozen=True):
    """What tells one run of a Slurm job from all others with its number, which Slurm uses again."""

    cluster: str  # Empty if Slurm did not say.
    start_wall_s: float
