"""What a card's own readings say about deep idle, whatever the policy has decided.

In deep idle, an idle card's memory and SM clocks are locked at their lowest. Work runs some twenty times
slower there. So waking a card does not wait for the daemon's loop, which may be slow or stalled: the actuator
refuses deep idle to a card that it has just seen at work.
"""

import math

from msgspec import Struct

from dvfsd.gpu.records import Card, Counter
from dvfsd.sampler.records import Observation
from dvfsd.sampler.sampler import PERIODS_S

# Deep idle is refused to a card that has been idle for less than this. The policy waits longer, so only a
# decision from before the last work is ever refused.
MIN_IDLE_S = 5.0
# dvfsd's memory lock counts as replaced once the memory has run at another low clock for this long. A display
# that is plugged in may raise that clock too, but by this time it has been seen, and the card woken.
REPLACED_AFTER_S = PERIODS_S[Counter.MEDIA] + 2.0


class Sleep(Struct, frozen=True):
    idle_s: float = math.inf  # The time since the last reading that was not idle, if there was one.
    lock_took: bool = False  # The memory has been seen at the clock of dvfsd's present lock.
    moved_s: float = 0.0  # For how long the memory has since run above that lock, but below full speed.

    @property
    def is_allowed(self) -> bool:
        return self.idle_s >= MIN_IDLE_S

    @property
    def lock_is_replaced(self) -> bool:
        """Whether somebody else's memory lock has clearly replaced dvfsd's, which is then not reset.

        On any weaker sign the lock is reset, since a low memory clock must never be left behind.
        """
        return self.moved_s >= REPLACED_AFTER_S


def watch_sleep(sleep: Sleep, card: Card, seen: Observation) -> Sleep:
    idle_s = sleep.idle_s + seen.window_s if seen.is_idle else 0.0
    locked_mhz, mem_mhz = seen.setting.memory_mhz, seen.mem_mhz
    if not (locked_mhz and mem_mhz and seen.is_idle):
        return Sleep(idle_s)
    moved = sleep.lock_took and mem_mhz > locked_mhz and not card.is_full_memory_clock(mem_mhz)
    return Sleep(
        idle_s, sleep.lock_took or mem_mhz == locked_mhz, sleep.moved_s + seen.window_s if moved else 0.0
    )
