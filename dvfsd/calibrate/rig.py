"""A node to measure, real or simulated, and the interface through which its GPUs run kernels."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from dvfsd.calibrate.kernels.catalogue import Kernel
from dvfsd.gpu.protocol import Driver
from dvfsd.gpu.records import Card


class Tally(Struct, frozen=True):
    """The work finished so far, and when its last batch ended. Two tallies give an exact rate."""

    work: float  # In the kernel's unit: FLOP or bytes.
    at_s: float


class Runner(Protocol):
    """Runs one kernel at a time on one GPU, in the background."""

    def offers(self, kernel: Kernel) -> bool: ...

    def start(self, kernel: Kernel) -> None:
        """Build the kernel, check its result and set it running. Raises DvfsdError."""

    def tally(self) -> Tally:
        """The work finished so far. Raises DvfsdError if the kernel has failed since it started."""

    def stop(self) -> None:
        """Stop the kernel. It is safe to call this again."""


class RunnerFactory(Protocol):
    def __call__(self, card: Card, peer: Card | None = None) -> Runner:
        """A runner for this card, whose GPU-to-GPU transfers go to `peer`."""


class Rig(Struct, frozen=True):
    """A node to measure, with the means to tell the time and to wait. A simulated one has its own time."""

    driver: Driver
    runner: RunnerFactory
    now_s: Callable[[], float]
    sleep: Callable[[float], None]
