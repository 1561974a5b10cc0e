"""The decision that a server's floor makes, with its sentence."""

from dvfsd.config.values import format_latency
from dvfsd.policy.clocks import cap_at, floor_mhz
from dvfsd.records import ClockFloor, Decision, Effect, FloorCause, Setting, Terms


def floor_cap_mhz(terms: Terms, floor: ClockFloor) -> int | None:
    """A server's requests come when they come, so its least energy is its least power: the lowest clock."""
    top_mhz = terms.card.clocks_mhz[-1]
    return cap_at(terms.card, max(floor.ratio * top_mhz, floor_mhz(terms, None)), top_mhz)


def floor_decision(terms: Terms, floor: ClockFloor, effect: Effect) -> Decision:
    cap_mhz = floor_cap_mhz(terms, floor)
    target = f"{format_latency(floor.target_s)} {floor.latency.words}"
    if floor.cause is FloorCause.MISSED:
        reason = f"At full speed, and even so the server misses its target of {target}."
    elif floor.cause is FloorCause.QUEUE:
        reason = "At full speed because the server's queue has grown."
    else:
        speed = f"Capped at {cap_mhz} MHz" if cap_mhz else "At full speed"
        reason = f"{speed}, the lowest clock known to keep the server's target of {target}."
    return Decision(Setting(cap_mhz), reason, effect, cause=floor.cause.value)
