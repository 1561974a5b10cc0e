"""Deep idle: the lowest memory clock and the lowest SM clock, for a card that a process has long held idle.

1. Measure: just before deep idle is due, lift any cap and read what the idle card draws by itself.
2. Sleep until any work shows. The saving is that power less the power that the card draws now.
3. Wake: the work has all but stood still, so its time under the locks is booked as delay.

A GPU's terms are the settings in force for it, and its watch holds its recent readings. The locks are the
driver's locks on the two clocks.
"""

import math
from collections import deque
from statistics import fmean

from dvfsd.estimate.records import Effect
from dvfsd.gpu.records import FULL_SPEED, Card, Lever, Setting
from dvfsd.policy.obstacles import obstacle
from dvfsd.policy.records import Decision, Terms
from dvfsd.policy.watch import Watch
from dvfsd.sampler.records import Observation

# A card leaves deep idle within this time. Work shows in utilization within 0.2 s, and is polled within 0.2 s
# more. The rest is for resetting the two locks.
WAKE_S = 0.5
# The idle power is the mean of this many readings.
IDLE_READINGS = 5
# The cap is lifted this long before deep idle. That lets the card settle and give its idle power, even when
# it is polled slowly.
MEASURE_S = 4.0
# Where `deep_idle_after` is not set, a forecast assumes that it is this long.
USUAL_WAIT_S = 300.0
# A forecast assumes that deep idle saves this share of the power. An idle L40S with a model loaded fell from
# 105 W to 35 W (Lei et al., arXiv 2604.04745). No other figure is known.
EXPECTED_SAVING = 1 - 35 / 105

_MEASURING = Decision(
    FULL_SPEED, "At full speed for a few seconds, to measure what deep idle will save.", cause="reference"
)


class DeepIdle:
    """What is remembered for one job on one GPU."""

    def __init__(self) -> None:
        # These are the latest observations of the idle card with no cap.
        self._uncapped: deque[Observation] = deque(maxlen=IDLE_READINGS)
        self._was_asleep = False

    def note(self, seen: Observation) -> None:
        if seen.is_idle and seen.settled and seen.setting.cap_mhz is None and not seen.setting.memory_mhz:
            self._uncapped.append(seen)

    def decide(self, terms: Terms, watch: Watch) -> Decision | None:
        """The decision to measure or to sleep, or None to leave the GPU to the other policies.

        The caller has checked that nothing, such as an operator's hold at full speed, forbids a cap.
        """
        wait_s = terms.deep_idle_after_s
        if watch.idle_s < wait_s - MEASURE_S or not (asleep := _lowest_clocks(terms, watch.latest)):
            return None
        measure_from_s = watch.active_s + wait_s - MEASURE_S
        measured = len(self._uncapped) == IDLE_READINGS and self._uncapped[0].end_s >= measure_from_s
        if watch.idle_s < wait_s or not measured:
            return _MEASURING
        reason = (
            f"In deep idle, with its memory at {asleep.memory_mhz} MHz, "
            "because a process holds the GPU but has long given it no work."
        )
        return Decision(asleep, reason, cause="deep_idle")

    def effect(self, seen: Observation, card: Card) -> Effect | None:
        """The slowdown and saving that deep idle caused in this poll, or None if it had no part in it.

        Call this for every poll, in order. Utilization lags, so the poll after the locks were lifted still
        shows work that ran under them.
        """
        waking, self._was_asleep = self._was_asleep and seen.busy_share, bool(seen.setting.memory_mhz)
        if not card.memory_range_mhz or not (self._was_asleep or waking):
            return None
        lowest_mhz, top_mhz = card.memory_range_mhz
        # Work is taken to slow in full with whichever of the two clocks has fallen more.
        slowdown = max(top_mhz / lowest_mhz, card.clocks_mhz[-1] / card.clocks_mhz[0]) - 1
        awake_w = [each.power_w for each in self._uncapped if each.power_w]
        # Work that crawls draws less power but for far longer, so only an idle card saves anything.
        if self._was_asleep and seen.busy_share == 0 and awake_w and seen.power_w:
            return Effect(slowdown, energy_ratio=seen.power_w / fmean(awake_w))
        return Effect(slowdown)


def expected_saving(terms: Terms, watch: Watch) -> float:
    """The share of an observed GPU's present power that deep idle might save."""
    wait_s = terms.deep_idle_after_s if terms.deep_idle_after_s < math.inf else USUAL_WAIT_S
    applies = watch.idle_s >= wait_s and _lowest_clocks(terms, watch.latest) and not obstacle(terms, watch)
    return EXPECTED_SAVING if applies else 0.0


def _lowest_clocks(terms: Terms, latest: Observation) -> Setting | None:
    """The setting for deep idle, or None if this GPU may not sleep.

    A display needs no check here, since a card that drives one never counts as idle.
    """
    card = terms.card
    if terms.deep_idle_barred or terms.lever is not Lever.LOCKED_CLOCKS or not card.memory_range_mhz:
        return None
    # Memory that is already slow, and not by dvfsd's lock, is resting or is locked by someone else.
    if not latest.jobs or not (latest.setting.memory_mhz or card.is_full_memory_clock(latest.mem_mhz)):
        return None
    return Setting(cap_mhz=card.clocks_mhz[0], memory_mhz=card.memory_range_mhz[0])
