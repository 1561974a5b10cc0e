"""When a job takes its references, which are the moments in which it runs with no cap to be measured.

A GPU that measures its reference while a peer is still capped sees no speed-up, and concludes that its own
cap is free. So every GPU of a job, on every node, lifts its cap in the same slots of the wall clock.
"""

from functools import lru_cache
from hashlib import blake2b

# A reference lasts this long, and so does a probe of a trial clock. That gives two whole seconds of readings,
# even though other nodes change their clocks a moment later.
STEP_S = 2.5
ROUND_S = 36.0  # The wall clock is divided into rounds of this length, each with one slot.
# A slot begins up to this far into its round, so that it does not fall on the same part of a periodic job
# every time.
JITTER_S = 33.0
# A job takes a reference in every round until it is this old. By then it has many, and needs few more.
YOUNG_S = 300.0
# An older job takes a reference once in this many rounds.
MATURE_ROUNDS = 3
# A job with an unlimited budget takes a reference once in this many rounds, only to keep its baseline true.
# It must be a multiple of `MATURE_ROUNDS`, since the job's other nodes may skip all other rounds.
RARE_ROUNDS = 9


@lru_cache(maxsize=1024)
def _share(text: str) -> float:
    """A number in [0, 1) that every node derives alike."""
    return int.from_bytes(blake2b(text.encode(), digest_size=4).digest(), "big") / 2**32


def slot_at(sync_key: str, wall_s: float) -> tuple[int, float]:
    """The number of this round, and the time since its slot began: negative if it has not.

    All nodes of a job pass the same `sync_key`, such as its Slurm id. Each key shifts the rounds by its own
    offset, so that a fleet does not step its power all at once.
    """
    number, into_round_s = divmod(wall_s - 3600 * _share(sync_key), ROUND_S)
    return int(number), into_round_s - JITTER_S * _share(f"{sync_key}/{number:.0f}")
