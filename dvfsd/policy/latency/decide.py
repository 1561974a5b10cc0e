"""The decision for a GPU under a latency target, with its sentence.

The floor here is the lowest clock that keeps the server's targets. A reference is a few seconds with no cap,
which measure what the cap saves.

The terms are the settings in force for the GPU, and its peers are those of the same server. GPM is NVIDIA's
set of fine-grained activity counters, which only newer cards have.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from dvfsd.base.instant import Instant
from dvfsd.config.records import Latency
from dvfsd.config.values import format_latency
from dvfsd.estimate.model import Model
from dvfsd.gpu.records import FULL_SPEED, Setting
from dvfsd.policy.adaptive.slots import RARE_ROUNDS, STEP_S, slot_at
from dvfsd.policy.choose import Feasible, choose
from dvfsd.policy.latency.energy import least_energy_mhz
from dvfsd.policy.reasons import Cause
from dvfsd.policy.records import ClockFloor, Decision, FloorCause, Terms
from dvfsd.policy.tracked import Tracked

# References are frequent until they hold this much busy time, as less would leave the baseline rough.
ENOUGH_REFERENCE_S = 8.0
# Without GPM nothing shows how much of a reference went to prompts, so only a longer mean evens them out.
ENOUGH_WITHOUT_GPM_S = 24.0


def decide_served(gpu: Tracked, floor: ClockFloor, peers: Iterable[Tracked], now: Instant) -> Decision:
    """Cap a server's GPU at the lowest clock that keeps its targets, or that of least energy if higher."""
    terms, served = gpu.terms, [peer for peer in peers if peer.terms.clock_floor]
    floor_mhz, least_mhz = floor.ratio * terms.card.clocks_mhz[-1], _least_energy_mhz(served or [gpu])
    feasible = Feasible(max(floor_mhz, least_mhz), safe_bound=terms.slowdown_budget, only_lowest=True)
    cap_mhz = choose(gpu.estimator.curve, terms, feasible)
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
    # A target lifts the slowdown budget, except for latency-sensitive work. So any other budget that is still
    # finite belongs to other work on the GPU.
    if not (math.isinf(terms.slowdown_budget) or terms.latency_sensitive):
        return lifted(Cause.NO_SAVING, " because the server shares the GPU with work that has no target")
    if math.isinf(least_mhz):
        return lifted(Cause.NO_SAVING, " because no lower clock is expected to save energy")
    if cap_mhz is None:
        return lifted(*_why_no_cap(floor, target))
    if _in_reference(terms.team, served, now):
        return lifted(Cause.REFERENCE, " for a few seconds, to measure what the cap saves")
    which = _which_clock(terms, floor_mhz, least_mhz)
    # A percentile target is kept over the whole run, so recent requests may miss it while the cap stays.
    span = " in the long run" if floor.percent else ""
    reason = f"Capped at {cap_mhz} MHz, {which} to keep the server's target of {target}{span}."
    return Decision(Setting(cap_mhz), reason, cause=floor.cause.value)


def _why_no_cap(floor: ClockFloor, target: str) -> tuple[Cause | FloorCause, str]:
    counted = "tokens" if floor.latency is Latency.TIME_PER_TOKEN else "requests"
    if floor.cause is FloorCause.OVERDRAWN:
        return floor.cause, f" to make up for earlier {counted} that missed the target of {target}"
    if floor.cause is FloorCause.FEW_REQUESTS:
        return floor.cause, f" because too few {counted} have been seen to judge the target of {target}"
    return Cause.NO_SAVING, f" because no lower clock is known to keep the target of {target}"


def _which_clock(terms: Terms, floor_mhz: float, least_mhz: float) -> str:
    if terms.latency_sensitive:
        return "the lowest clock that suits latency-sensitive work and is known"
    if least_mhz > floor_mhz:
        return "the allowed clock of least energy, which is enough"
    return "the lowest clock known"


def _least_energy_mhz(gpus: Sequence[Tracked]) -> float:
    """The highest of the GPUs' clocks of least energy, since a server's GPUs wait for each other.

    It is infinite if no cap saves energy on one of them.
    """
    working = [gpu for gpu in gpus if gpu.estimator.model.has_work] or gpus
    return max(least_energy_mhz(gpu.estimator.curve, gpu.terms) or math.inf for gpu in working)


def _in_reference(server: str, gpus: Sequence[Tracked], now: Instant) -> bool:
    """Whether the server is to run with no cap just now, to be measured.

    The slots for that follow from the wall clock, so all of a server's GPUs take them together.
    """
    # An estimator drops its measurements when the work changes. It then needs a reference at once.
    if any(now.monotonic_s - gpu.estimator.dropped_s < STEP_S for gpu in gpus):
        return True
    number, into_slot_s = slot_at(server, now.wall_s)
    # Few polls are in a slot, and only those need to count the references.
    return 0 <= into_slot_s < STEP_S and (number % RARE_ROUNDS == 0 or _lacks_references(gpus))


def _lacks_references(gpus: Sequence[Tracked]) -> bool:
    """The server's saving is the sum of its GPUs', whose errors average out, so their mean decides."""
    shares = [_share_of_enough(gpu.estimator.model) for gpu in gpus if gpu.estimator.model.has_work]
    return bool(shares) and fmean(shares) <= 1


def _share_of_enough(model: Model) -> float:
    busy_s = sum(row.busy_s for row in model.rows if row.is_reference and row.shows_power)
    return busy_s / (ENOUGH_REFERENCE_S if model.expected.has_gpm else ENOUGH_WITHOUT_GPM_S)
