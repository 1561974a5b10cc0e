"""Naming a GPU's class of work, such as compute or memory, steadily from noisy counters.

The counters are smoothed into evidence, the effect of a cap is taken out of that, and `rules.py` judges it. A
new class must last a moment before it is named. GPM is the set of fine counters on Hopper and later cards.
"""

from collections import deque

from msgspec.structs import replace

from dvfsd.config.records import WorkClass
from dvfsd.gpu.records import Gpm
from dvfsd.sampler.records import UTILIZATION_PER_BANDWIDTH
from dvfsd.sampler.rules import VOLTAGE_FLOOR_CLOCK, Evidence, judge
from dvfsd.sampler.windows import NEVER_IDLE_POWER_SHARE, Reading, mean, pipes_pct

# Counters are smoothed over the first of these times, which is longer than a training step's ups and downs. A
# new class must then last for the second, and so is still named within 3 s. Neither is a whole number of
# polls, so that jitter cannot add or drop one.
SMOOTHING_S = 1.55
CONFIRM_S = 0.45
# Link traffic is divided by the busy share, but never by less than this, since a short burst proves little.
LINK_MIN_BUSY = 0.5
# An idle card's housekeeping keeps its links and its engines below this share of their peak.
IDLE_ACTIVITY = 0.02
# An idle context is taken to draw this share of the power limit, as on data-centre cards, until this card
# shows its own.
ASSUMED_IDLE_POWER = 0.2
# Power rises this long before utilization does, so a later reading may already be that of new work.
UTILIZATION_LAG_S = 0.45
# A counter that falls with the clock may fall by this further factor, and still be taken for the same work.
FALL_MARGIN = 0.8


class Classifier:
    def __init__(self) -> None:
        self._class = WorkClass.UNKNOWN
        self._readings: deque[Reading] = deque()
        self._idle_power = ASSUMED_IDLE_POWER
        # The evidence of the present work, at the highest clock at which it was seen.
        self._reference: Evidence | None = None
        self._candidate = self._class
        self._candidate_since_s = 0.0

    def update(self, reading: Reading, gpm: Gpm | None, link: float | None, *, may_idle: bool) -> WorkClass:
        """The class now, given the latest GPM window and the share of a link's capacity that is in use.

        `may_idle` is False if the card may be driving a display or coding video, and so is never called idle.
        """
        readings = self._readings
        readings.append(reading)
        while readings[0].at_s < reading.at_s - SMOOTHING_S:
            readings.popleft()

        if may_idle and self._is_quiet(gpm, link):
            self._class = self._candidate = WorkClass.IDLE
            self._reference = None
            self._learn_idle_power()
            return self._class
        if self._class is WorkClass.IDLE:
            # Idle ends at once, and its zeros must not water down the new work.
            self._class = WorkClass.UNKNOWN
            readings.clear()
            readings.append(reading)

        evidence = self._evidence(gpm, link)
        if not any(each.capped for each in readings):
            self._reference = evidence
        verdict = judge(as_uncapped(evidence, self._reference), self._idle_power, self._class)
        if verdict is not self._candidate:
            self._candidate, self._candidate_since_s = verdict, reading.at_s
        elif verdict is not self._class and reading.at_s - self._candidate_since_s >= CONFIRM_S:
            self._class, self._reference = verdict, evidence
        return self._class

    def _is_quiet(self, gpm: Gpm | None, link: float | None) -> bool:
        latest = self._readings[-1]
        return (
            all(each.util_gpu_pct == 0 for each in self._readings)
            and (latest.power_share or 0) < NEVER_IDLE_POWER_SHARE
            and (link or 0) < IDLE_ACTIVITY
            and (gpm is None or (gpm.graphics_pct or 0) / 100 < IDLE_ACTIVITY)
        )

    def _learn_idle_power(self) -> None:
        """Note what this card draws when it is idle, as a share of its limit and scaled to the top clock."""
        reading = self._readings[0]
        if self._readings[-1].at_s - reading.at_s < UTILIZATION_LAG_S:
            return
        # An idle card has a high clock only while it holds a context, and then draws more than an empty one.
        # Learn that higher power, or a kernel that only spins, and draws about as much, would pass for work.
        clock = reading.clock_share or 0
        if reading.power_share and not reading.capped and clock >= VOLTAGE_FLOOR_CLOCK:
            self._idle_power = min(reading.power_share / clock, NEVER_IDLE_POWER_SHARE)

    def _evidence(self, gpm: Gpm | None, link: float | None) -> Evidence:
        readings = self._readings
        gpm = gpm or Gpm()
        busy_pct = max(mean([each.util_gpu_pct for each in readings]) or 0, gpm.graphics_pct or 0)
        # This turns a percentage of all the time into a share of the busy time.
        per_busy = 1 / max(busy_pct, 1)
        # Without GPM, the share of peak memory bandwidth can only be estimated from utilization.memory.
        coarse_pct = (mean([each.util_mem_pct for each in readings]) or 0) / UTILIZATION_PER_BANDWIDTH
        return Evidence(
            busy=busy_pct / 100,
            clock=mean([each.clock_share for each in readings]) or 1.0,
            memory=max(coarse_pct, gpm.dram_pct or 0) * per_busy,
            link=(link or 0) / max(busy_pct / 100, LINK_MIN_BUSY),
            power=mean([each.power_share for each in readings]) or 0,
            pipe=max(pipes_pct(gpm), default=0) * per_busy,
            sms=None if gpm.sm_pct is None else gpm.sm_pct * per_busy,
        )


def as_uncapped(evidence: Evidence, reference: Evidence | None) -> Evidence:
    """Estimate the evidence that this work would give with no cap, so that a cap cannot change its class.

    `reference` is earlier evidence from a higher clock. A quantity that has fallen from there by no more than
    the lower clock explains is put back to its earlier value.
    """
    if reference is None or evidence.clock >= reference.clock:
        return evidence
    least = FALL_MARGIN * evidence.clock / reference.clock

    def restored(now: float, before: float) -> float:
        return before if least * before <= now < before else now

    same_power = (
        evidence.power <= reference.power
        and evidence.power_at_top_clock >= least * reference.power_at_top_clock
    )
    return replace(
        evidence,
        power=reference.power if same_power else evidence.power,
        clock=reference.clock if same_power else evidence.clock,
        memory=restored(evidence.memory, reference.memory),
        link=restored(evidence.link, reference.link),
        # The same arithmetic fills more of a slower pipe.
        pipe=evidence.pipe * evidence.clock / reference.clock,
    )
