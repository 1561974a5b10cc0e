"""The one place that picks a back end: NVIDIA's driver, or a simulated node."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, overload

from dvfsd.gpu.nvml.driver import NvmlDriver

if TYPE_CHECKING:
    from dvfsd.sim.world import SimNode


@overload
def open_driver(
    simulated: None = None, clock: Callable[[], float] = ..., *, seed: int = ..., empty: bool = ...
) -> NvmlDriver: ...


@overload
def open_driver(
    simulated: str, clock: Callable[[], float] = ..., *, seed: int = ..., empty: bool = ...
) -> "SimNode": ...


def open_driver(
    simulated: str | None = None,
    clock: Callable[[], float] = time.monotonic,
    *,
    seed: int = 0,
    empty: bool = False,
) -> "NvmlDriver | SimNode":
    """This machine's GPUs, or the simulated node of this name. No GPU is touched until `connect`.

    A simulated node runs by `clock`, and `seed` picks its jobs unless it is to be `empty`.
    """
    if simulated is None:
        return NvmlDriver()
    # This is imported late, so that restoring a real card never needs the simulator.
    from dvfsd.sim.nodes import build_node

    return build_node(simulated, clock, seed, empty=empty)
