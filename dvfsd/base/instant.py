"""The present time, as it is passed to code that reads no clock of its own."""

from msgspec import Struct


class Instant(Struct, frozen=True):
    monotonic_s: float
    wall_s: float
    wall_synchronised: bool = True  # False only when the node's clock is known to be adrift.
