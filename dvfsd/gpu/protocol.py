"""The one interface to GPUs. Reading and writing are separate objects, so a reader cannot write.

Every method may raise GpuError, and with a real driver may hang for minutes.
"""

from collections.abc import Set
from typing import Protocol, runtime_checkable

from dvfsd.gpu.records import Card, Counter, Sample


class Gpu(Protocol):
    """One GPU, read-only. It is used from one thread at a time."""

    @property
    def card(self) -> Card: ...

    def read(self, counters: Set[Counter]) -> Sample:
        """Read these counters. One that fails is left None; only a GPU that is gone raises."""


class Controls(Protocol):
    """One GPU's settings. Only the actuator writes through one."""

    def lock_clocks(self, min_mhz: int, max_mhz: int) -> None: ...

    def unlock_clocks(self) -> None: ...

    def memory_clock_mhz(self) -> int:
        """The clock at which the memory runs just now. No getter shows a lock on it."""

    def lock_memory(self, min_mhz: int, max_mhz: int) -> None: ...

    def unlock_memory(self) -> None: ...

    def application_clocks_mhz(self) -> tuple[int, int]:
        """The memory clock and the SM clock."""

    def set_application_clocks(self, mem_mhz: int, sm_mhz: int) -> None: ...

    def power_limit_w(self) -> float: ...

    def set_power_limit(self, limit_w: float) -> None: ...


@runtime_checkable
class ShowsClockRange(Protocol):
    """Controls whose driver may say between which SM clocks the card can run just now."""

    def clock_range_mhz(self) -> tuple[int, int] | None: ...


class Driver(Protocol):
    """A node's GPUs."""

    def connect(self) -> int:
        """Open the driver, if it is not open, and count its GPUs."""

    def open(self, index: int) -> Gpu: ...

    def uuid(self, index: int) -> str:
        """A GPU's UUID, with none of the other questions that opening it asks."""

    def controls(self, index: int) -> Controls: ...

    def close(self) -> None:
        """Close the driver. The GPUs that were opened can no longer be used, until they are opened again."""
