"""Which class the evidence of a busy GPU points to. Every quantity is a share of the card's own capacity."""

from msgspec import Struct

from dvfsd.config.records import WorkClass

# Work that keeps memory busy for most of its time is waiting for memory most of its time.
MEMORY_BOUND = 0.5
# A transfer to one peer may use only two of six NVLinks, and protocols take their cut of those.
LINK_BOUND = 0.2
# Feeding a transfer or polling a flag leaves the arithmetic pipes all but empty.
PIPES_WORKING = 0.15
# Collectives and spin-waits occupy at most a quarter of the SMs; real kernels fill the card.
SMS_WORKING = 0.35
# Power, from 0 for an idle context to 1 at the limit. Spinning adds about 0.03, and transfers up to 0.3.
LOAD_WORKING = 0.1
LOAD_HEAVY = 0.35
# Power falls about as fast as the clock down to here, where the voltage reaches its floor.
VOLTAGE_FLOOR_CLOCK = 0.6
# Below this, whole percents are too coarse to divide by the busy time.
BARELY_BUSY = 0.1
# The class in force keeps its place until the evidence is this much short of the threshold.
HYSTERESIS = 0.85


class Evidence(Struct, frozen=True):
    """Smoothed counters. Memory, link, pipe and SM shares are per unit of busy time."""

    busy: float
    clock: float
    memory: float
    link: float
    power: float
    pipe: float = 0.0  # The busiest arithmetic pipe, where the card has GPM.
    sms: float | None = None

    @property
    def power_at_top_clock(self) -> float:
        return self.power / max(self.clock, VOLTAGE_FLOOR_CLOCK)


def judge(evidence: Evidence, idle_power: float, present: WorkClass) -> WorkClass:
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
