"""A simulated card's counts of cycles, from which GPM works out how active each pipe was.

A pipe is one of an SM's arithmetic units, and GPM is NVML's set of fine counters. On a real H200 whose clock
moves within a window, GPM gives a pipe's active cycles over all cycles. That is not its mean over time.
"""

from typing import NamedTuple

from dvfsd.sim.work import Activity


class Cycles(NamedTuple):
    """In millions: all that have passed, and those in which each pipe was active."""

    elapsed: float = 0.0
    integer: float = 0.0
    tensor: float = 0.0
    fp64: float = 0.0
    fp32: float = 0.0
    fp16: float = 0.0

    def shares_since(self, earlier: "Cycles") -> "Cycles":
        """Each count's growth, as a share of the cycles that have passed."""
        elapsed = self.elapsed - earlier.elapsed
        return Cycles(*[(now - before) / elapsed for now, before in zip(self, earlier, strict=True)])


class CycleCounter:
    def __init__(self, now_s: float, sm_mhz: int) -> None:
        self._before, self._since_s, self._sm_mhz, self._activity = Cycles(), now_s, sm_mhz, Activity()

    def switch(self, now_s: float, sm_mhz: int, activity: Activity) -> None:
        self._before, self._since_s, self._sm_mhz, self._activity = self.at(now_s), now_s, sm_mhz, activity

    def at(self, now_s: float) -> Cycles:
        before, active, passed = self._before, self._activity, self._sm_mhz * (now_s - self._since_s)
        return Cycles(
            before.elapsed + passed,
            before.integer + passed * active.integer,
            before.tensor + passed * active.tensor,
            before.fp64 + passed * active.fp64,
            before.fp32 + passed * active.fp32,
            before.fp16 + passed * active.fp16,
        )
