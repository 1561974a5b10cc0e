"""The decision for a GPU under a latency target, with its sentence."""

import math
from collections.abc import Iterable

from dvfsd.base.instant import Instant
from dvfsd.config.values import format_latency
from dvfsd.gpu.records import FULL_SPEED, Setting
from dvfsd.policy.adaptive.slots import STEP_S, slot_at
from dvfsd.policy.choose import BUSY_CLASSES, Feasible, choose, floor_mhz
from dvfsd.policy.reasons import Cause
from dvfsd.policy.records import ClockFloor, Decision, FloorCause
from dvfsd.policy.tracked import Tracked

# References are frequent until they hold this much busy time, as less would leave the baseline rough.
ENOUGH_REFERENCE_S = 8.0


def decide_served(gpu: Tracked, floor: ClockFloor, peers: Iterable[Tracked], now: Instant) -> Decision:
    """A server's requests come when they come, so its least energy is its least power: the lowest clock."""
    terms, curve = gpu.terms, gpu.estimator.curve
    lowest_mhz = max(floor.ratio * terms.card.clocks_mhz[-1], floor_mhz(terms, BUSY_CLASSES))
    cap_mhz = choose(curve, terms, Feasible(lowest_mhz, only_lowest=True))
    target = f"{format_latency(floor.target_s)} {floor.latency.words}"
    target += f" at p{floor.percent:g}" if floor.percent else ""

    def lifted(cause: Cause | FloorCause, clause: str) -> Decision:
        return Decision(FULL_SPEED, f"At full speed{clause}.", cause=cause.value)

    if floor.cause is FloorCause.MISSED:
        return lifted(floor.cause, f", and even so the server misses its target of {target}")
    if floor.cause is FloorCause.UNMEASURED:
        return lifted(floor.cause, " because the server's latency cannot be measured")
    if floor.cause is FloorCause.QUEUE:
        return lifted(floor.cause, " because the server's queue has grown")
    if not math.isinf(terms.slowdown_budget):
        return lifted(Cause.NO_SAVING, " because the server shares the GPU with work that has no target")
    if cap_mhz is None:
        return lifted(Cause.NO_SAVING, f" because no lower clock is known to keep the target of {target}")
    if _in_reference(terms.team, peers, now.wall_s):
        return lifted(Cause.REFERENCE, " for a few seconds, to measure what the cap saves")
    reason = f"Capped at {cap_mhz} MHz, the lowest clock known to keep the server's target of {target}."
    return Decision(Setting(cap_mhz), reason, cause=floor.cause.value)


def _in_reference(server: str, gpus: Iterable[Tracked], wall_s: float) -> bool:
    """The slots follow from the wall clock, so all of a server's GPUs take them together."""
    models = (gpu.estimator.model for gpu in gpus if gpu.terms.clock_floor)
    rarely = all(
        sum(row.busy_s for row in model.rows if row.is_reference and row.shows_power) > ENOUGH_REFERENCE_S
        for model in models
        if model.has_work
    )
    return 0 <= slot_at(server, wall_s, rarely=rarely)[1] < STEP_S
