"""Which class the evidence of a busy GPU points to. Every quantity is a share of the card's own capacity.

A class is a kind of work, named for what limits it: compute, memory or communication. A pipe is one of an
SM's arithmetic units, such as FP32 or the Tensor Cores. Only GPM, NVML's fine counters, shows the pipes and
SMs.
"""

from msgspec import Struct

from dvfsd.config.records import WorkClass

# Work is memory-bound from this share of the peak bandwidth, since it then waits for memory most of the time.
MEMORY_BOUND = 0.5
# Work is communication from this share of a link's capacity. It is low, since a transfer to one peer may use
# only two of six NVLinks, and protocols take their cut of those.
LINK_BOUND = 0.2
# A pipe that is this busy shows real arithmetic. Feeding a transfer or polling a flag leaves the pipes all
# but empty.
PIPES_WORKING = 0.15
# Real kernels fill more than this share of the SMs. Collectives and spin-waits occupy at most a quarter.
SMS_WORKING = 0.35
# The load is the power on a scale from 0 for an idle context to 1 at the limit. Work is compute from the
# first of these loads, and is too heavy to be communication from the second. Spinning adds about 0.03, and
# transfers up to 0.3.
LOAD_WORKING = 0.1
LOAD_HEAVY = 0.35
# Power falls about as fast as the clock down to this share of the top clock, where the voltage stops falling.
VOLTAGE_FLOOR_CLOCK = 0.6
# Below this busy share, counters in whole percents are too coarse to divide by the busy time.
BARELY_BUSY = 0.1
# The present class stays until its evidence falls below this share of the threshold.
HYSTERESIS = 0.85


class Evidence(Struct, frozen=True):
    """Smoothed counters. Memory, link, pipe and SM shares are per unit of busy time."""

    busy: float
    clock: float
    memory: float
    link: float
    power: float
    pipe: float = 0.0  # The busiest arithmetic pipe, where the card has GPM.
    sms: float | None = None  # The share of the SMs that are active, where the card has GPM.

    @property
    def power_at_top_clock(self) -> float:
        """The power scaled up to the top clock, so that one threshold serves at any clock."""
        return self.power / max(self.clock, VOLTAGE_FLOOR_CLOCK)


def judge(evidence: Evidence, idle_power: float, present: WorkClass) -> WorkClass:
    """The class that the evidence points to. The `present` class has its thresholds eased."""

    def ease(*favoured: WorkClass) -> float:
        return HYSTERESIS if present in favoured else 1.0

    load = (evidence.power_at_top_clock - idle_power) / (1 - idle_power)
    if evidence.sms is not None and evidence.sms < SMS_WORKING * ease(WorkClass.COMPUTE):
        load = 0.0  # Whatever draws the power, it is not the SMs.
    busy = evidence.busy >= BARELY_BUSY * ease(WorkClass.COMPUTE, WorkClass.MEMORY)
    arithmetic = evidence.pipe >= PIPES_WORKING * ease(WorkClass.COMPUTE)
    heavy = arithmetic or load * ease(WorkClass.COMMUNICATION) >= LOAD_HEAVY

    if busy and evidence.memory >= max(MEMORY_BOUND, evidence.pipe) * ease(WorkClass.MEMORY):
        return WorkClass.MEMORY
    if evidence.link >= LINK_BOUND * ease(WorkClass.COMMUNICATION) and not heavy:
        return WorkClass.COMMUNICATION
    if busy and (arithmetic or load >= LOAD_WORKING * ease(WorkClass.COMPUTE)):
        return WorkClass.COMPUTE
    return WorkClass.UNKNOWN
