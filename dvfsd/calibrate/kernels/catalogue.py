"""The synthetic kernels that `bench`, `calibrate` and `selftest` can run.

The ladder is a series of kernels that stream through memory, with more and more arithmetic on each byte.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from dvfsd.base.errors import InputError
from dvfsd.config.records import WorkClass
from dvfsd.config.values import quoted, suggest

# These arithmetic intensities run from memory-bound on any card to compute-bound on any card.
LADDER_FLOP_PER_BYTE = (1, 4, 16, 64, 256)


class Kernel(Struct, frozen=True):
    name: str
    work_class: WorkClass | None  # The one that it is built for. None where that depends on the card.
    unit: str  # The unit of its work, "FLOP" or "B".
    intensity: int | None = None  # FLOP per byte, on the ladder.


def _ladder_kernel(intensity: int) -> Kernel:
    ends = {LADDER_FLOP_PER_BYTE[0]: WorkClass.MEMORY, LADDER_FLOP_PER_BYTE[-1]: WorkClass.COMPUTE}
    return Kernel(f"ladder-{intensity}", ends.get(intensity), "FLOP", intensity)


KERNELS = (
    Kernel("fp16", WorkClass.COMPUTE, "FLOP"),
    Kernel("fp32", WorkClass.COMPUTE, "FLOP"),
    Kernel("fp64", WorkClass.COMPUTE, "FLOP"),
    Kernel("tensor", WorkClass.COMPUTE, "FLOP"),
    Kernel("stream", WorkClass.MEMORY, "B"),
    *map(_ladder_kernel, LADDER_FLOP_PER_BYTE),
    Kernel("host-to-gpu", WorkClass.COMMUNICATION, "B"),
    Kernel("gpu-to-host", WorkClass.COMMUNICATION, "B"),
    Kernel("peer", WorkClass.COMMUNICATION, "B"),
)
IDLE = Kernel("idle", WorkClass.IDLE, "B")  # Holds a context and does no work.


def kernels_named(names: Iterable[str], among: Sequence[Kernel]) -> list[Kernel]:
    known = {kernel.name: kernel for kernel in among}
    wanted = dict.fromkeys(name.strip().lower() for name in names)
    for name in wanted:
        if name not in known:
            raise InputError(f"there is no kernel {quoted(name)}. {suggest(name, known)}")
    return [known[name] for name in wanted]
