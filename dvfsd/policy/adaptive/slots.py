"""When a job takes its references.

A GPU that measures its reference while a peer is still capped sees no speed-up, and concludes that its own
cap is free. So every GPU of a job, on every node, lifts its cap in the same slot of the wall clock.
"""

from functools import lru_cache
from hashlib import blake2b

ROUND_S = 60.0  # One reference a round: about 5% of the time passes with no saving.
RARE_ROUNDS = 5  # With no budget to hold, a reference only keeps the baseline true.
JITTER_S = 20.0  # Keeps the slots from falling on the same part of a periodic job every time.


@lru_cache(maxsize=1024)
def _share(text: str) -> float:
    """A number in [0, 1) that every node derives alike."""
    return int.from_bytes(blake2b(text.encode(), digest_size=4).digest(), "big") / 2**32


def seconds_into_slot(sync_key: str, wall_s: float, *, rare: bool = False) -> float:
    """The time since this round's slot began; negative while it is still to come.

    Each job has its own offset, so that a fleet does not step its power all at once.
    """
    round_number, into_round_s = divmod(wall_s - ROUND_S * _share(sync_key), ROUND_S)
    if rare and round_number % RARE_ROUNDS:
        return -ROUND_S
    return into_round_s - JITTER_S * _share(f"{sync_key}/{round_number:.0f}")
