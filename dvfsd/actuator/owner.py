"""Telling from a card's clock that something else controls it. Pure, and best effort.

A card has one clock lock, which dvfsd uses to set its cap. The driver does not record who set the lock, and
has no reliable call to read it. Setting or resetting it erases anyone else's. So another owner is inferred
from a loaded card that runs above dvfsd's cap, or too slowly with no throttle to explain it.

Throughout, `least_mhz` is the lowest clock that is normal for a busy card, as `normal_mhz` gives it.
"""

from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.gpu.records import Card
from dvfsd.sampler.records import Observation

LOADED_BUSY_SHARE = 0.8  # A card that is less busy than this may have its clock lowered by the driver.
CLOCK_TOLERANCE = 0.03  # Clocks within this share, which is a few steps, count as the same clock.
NEAR_POWER_LIMIT = 0.9  # Above this share of its limit a card may throttle between two readings.
CONFIRM_S = 5.0  # Some cards are reported to take 4 s to come down to a new lock under load.
BACK_OFF_S = 60.0  # dvfsd waits this long after a cap was overridden, so that two owners do not fight.
# A GeForce card lists a top clock that it never reaches. Its base clock is above this share of that clock.
BASE_SHARE_OF_TOP = 0.5
PARKED_SHARE_OF_TOP = 0.35  # An idle card parks below this share of its top clock.
# A GeForce card's boost clock varies with heat and work, but stays above this share of the highest one seen.
NORMAL_SHARE_OF_HIGHEST = 0.85


class Sign(Enum):
    """What one observation says."""

    NOTHING = auto()  # No evidence: the load is light, the clock is unknown, or a throttle may explain it.
    EMPTY = auto()  # The card has no process and no work.
    NORMAL = auto()
    ABOVE_CAP = auto()  # It runs faster than dvfsd's cap allows.
    TOO_SLOW = auto()  # It runs below both its normal clock and any cap of dvfsd's.


class Lock(Enum):
    """Whose lock the card has, if dvfsd had set one."""

    OURS = auto()  # The lock is dvfsd's, or slows nothing, so it is safe to reset.
    THEIRS = auto()  # Another program's lock has replaced ours. Forget ours.
    # Something holds the clock below our cap, so our lock may or may not still be there. It is left alone,
    # and stays in the journal of settings to undo.
    UNSURE = auto()


class Owner(Struct, frozen=True):
    """What is known, from one poll to the next, of who controls a card's clock."""

    problem: str = ""  # Once another owner is confirmed, a clause for the user on what was seen.
    lock: Lock = Lock.OURS
    # The card is slow with no cap, so a new cap might replace a lock that is not yet confirmed.
    suspect: bool = False
    sign: Sign = Sign.NOTHING
    sign_for_s: float = 0.0
    back_off_until_s: float = 0.0
    cap_mhz: int | None = None  # The latest cap, which is remembered while the lock is in doubt.
    sm_mhz: int | None = None
    sm_before_cap_mhz: int | None = None
    highest_mhz: int = 0  # The highest clock that the card held under load for two readings in a row.


def watch(owner: Owner, card: Card, seen: Observation) -> Owner:
    """Take in one observation. A sign changes the verdict only after it has lasted for `CONFIRM_S`."""
    if seen.setting.cap_mhz != owner.cap_mhz and owner.lock is not Lock.UNSURE:
        owner = replace(owner, cap_mhz=seen.setting.cap_mhz, sm_before_cap_mhz=owner.sm_mhz)
    if not seen.settled:  # The readings may span a change of setting.
        return owner
    if _is_loaded(seen) and owner.sm_mhz and seen.sm_mhz:
        owner = replace(owner, highest_mhz=max(owner.highest_mhz, min(owner.sm_mhz, seen.sm_mhz)))
    least_mhz = normal_mhz(card, owner.highest_mhz)
    sign = _sign(least_mhz, seen)
    # The first sighting starts the count, so that one long gap between polls proves nothing.
    for_s = owner.sign_for_s + seen.window_s if sign is owner.sign else 0.0
    suspect = may_be_locked(card, least_mhz, seen)
    owner = replace(owner, sign=sign, sign_for_s=for_s, sm_mhz=seen.sm_mhz, suspect=suspect)
    if for_s < CONFIRM_S:
        return owner
    if owner.problem:
        return _reconsider(owner, seen)
    return _confirm_other_owner(owner, least_mhz, seen) if sign in (Sign.ABOVE_CAP, Sign.TOO_SLOW) else owner


def _confirm_other_owner(owner: Owner, least_mhz: float, seen: Observation) -> Owner:
    """Record that another program controls the clock, and judge whose lock the card now has."""
    if owner.cap_mhz is None:
        return replace(owner, problem=f"something else holds its clock at {seen.sm_mhz} MHz")
    if owner.sign is Sign.TOO_SLOW:
        lock = Lock.UNSURE
    elif _below(seen.sm_mhz, least_mhz) and owner.sm_before_cap_mhz not in (None, seen.sm_mhz):
        # The clock is above dvfsd's cap but below normal, so another lock holds it. The reading has changed
        # since the cap was set, which rules out a stuck reading on a card whose cap works.
        lock = Lock.THEIRS
    else:
        lock = Lock.OURS
    problem = f"something else moved its clock to {seen.sm_mhz} MHz under a cap of {owner.cap_mhz} MHz"
    return replace(owner, problem=problem, lock=lock, back_off_until_s=seen.end_s + BACK_OFF_S)


def _reconsider(owner: Owner, seen: Observation) -> Owner:
    """Clear a doubt about the lock, or the other owner, once the clock behaves as expected again."""
    if owner.lock is Lock.UNSURE:
        at_our_cap = not _below(seen.sm_mhz, owner.cap_mhz) and not _below(owner.cap_mhz, seen.sm_mhz)
        # The cap is not in `seen` once dvfsd has given it up, so our own lock then shows as TOO_SLOW.
        gone = owner.sign is Sign.NORMAL or (owner.sign is Sign.TOO_SLOW and at_our_cap)
        return replace(owner, lock=Lock.OURS) if gone else owner
    if owner.sign in (Sign.NORMAL, Sign.EMPTY) and seen.end_s >= owner.back_off_until_s:
        return Owner(sm_mhz=seen.sm_mhz, highest_mhz=owner.highest_mhz)
    return owner


def _sign(least_mhz: float, seen: Observation) -> Sign:
    if seen.jobs == () and not seen.busy_share:
        return Sign.EMPTY
    if seen.sm_mhz is None or not _is_loaded(seen):
        return Sign.NOTHING
    cap_mhz = seen.setting.cap_mhz
    if _below(cap_mhz, seen.sm_mhz):
        return Sign.ABOVE_CAP
    if _below(seen.sm_mhz, least_mhz) and (cap_mhz is None or _below(seen.sm_mhz, cap_mhz)):
        return Sign.NOTHING if _may_be_throttled(seen) else Sign.TOO_SLOW
    return Sign.NORMAL


def may_be_locked(card: Card, least_mhz: float, seen: Observation) -> bool:
    """Whether an uncapped, unthrottled card runs below `least_mhz`, as it would under another's lock.

    It answers for an idle card too, so that the cap for an idle context does not erase a site's lock.
    """
    if seen.setting.cap_mhz is not None or _may_be_throttled(seen):
        return False
    parked = not seen.busy_share and _below(seen.sm_mhz, (card.max_sm_mhz or 0) * PARKED_SHARE_OF_TOP)
    resting = not _is_loaded(seen) and seen.sm_mhz == card.default_sm_mhz  # Load would make it boost.
    return _below(seen.sm_mhz, least_mhz) and not parked and not resting


def shows_lock(card: Card, floor_mhz: int, ceiling_mhz: int) -> bool:
    """Whether the clock range that the driver reports is narrower than a card makes it by itself.

    The range is that of the present performance state, so a parked card has a low ceiling of its own.
    """
    if not (top_mhz := card.max_sm_mhz):
        return False
    raised = floor_mhz > max(card.clocks_mhz[0] if card.clocks_mhz else 0, top_mhz * PARKED_SHARE_OF_TOP)
    normal_ceiling_mhz = card.boost_sm_mhz or top_mhz * NORMAL_SHARE_OF_HIGHEST
    # A ceiling below the base clock may be that of a low performance state, so it is no evidence.
    lowered = top_mhz * BASE_SHARE_OF_TOP < ceiling_mhz < normal_ceiling_mhz
    return raised or (lowered and ceiling_mhz != card.default_sm_mhz)


def normal_mhz(card: Card, highest_mhz: int = 0) -> float:
    """The least clock that a busy card holds when nothing restrains it.

    A data-centre card reports it as its boost clock, on every driver. For any other card it is the higher of
    two lower bounds: the base clock, and a share of the highest clock seen.
    """
    base_mhz = card.default_sm_mhz or (card.max_sm_mhz or 0) * BASE_SHARE_OF_TOP
    return card.boost_sm_mhz or max(base_mhz, highest_mhz * NORMAL_SHARE_OF_HIGHEST)


def _is_loaded(seen: Observation) -> bool:
    return (seen.busy_share or 0.0) >= LOADED_BUSY_SHARE


def _may_be_throttled(seen: Observation) -> bool:
    near_limit = seen.power_w and seen.power_limit_w and seen.power_w > seen.power_limit_w * NEAR_POWER_LIMIT
    return bool(seen.throttles is None or seen.throttles or near_limit)


def _below(mhz: float | None, other_mhz: float | None) -> bool:
    return mhz is not None and other_mhz is not None and mhz < other_mhz * (1 - CLOCK_TOLERANCE)
