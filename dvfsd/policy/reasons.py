"""Why the adaptive policy chose a cap: as a cause with its figures, and as a sentence."""

from enum import Enum

from msgspec import Struct

from dvfsd.records import BaselineSource, Card, Effect


class Cause(str, Enum):
    REFERENCE = "reference"
    PROBE = "probe"
    MEASURED = "measured"
    SATURATED = "saturated"
    SLACK = "slack"
    SAFE_BOUND = "safe_bound"
    NO_SAVING = "no_saving"


class BoundReason(str, Enum):
    """Why a GPU may not go below the safe bound."""

    LATENCY_SENSITIVE = "a GPU of the job is latency-sensitive"
    CLOCK_ADRIFT = "the job spans nodes and this node's clock is not synchronised"
    NOT_JOINT = "this work has not yet been measured with none of the job's GPUs capped"
    NO_SIGNAL = "no counter shows this work's progress"


class Plan(Struct, frozen=True):
    cap_mhz: int | None
    cause: Cause
    effect: Effect = Effect()
    bound_reason: BoundReason | None = None
    waits_for: Card | None = None
    spends_surplus: bool = False  # The slowdown is over the budget, as the job's account allows.


def sentence(plan: Plan) -> str:
    capped = f"Capped at {plan.cap_mhz} MHz"
    if plan.cause is Cause.REFERENCE:
        return "At full speed for a few seconds, to measure the work without a cap."
    if plan.cause is Cause.PROBE:
        if plan.cap_mhz is None:
            return "At full speed while another GPU of the job tries a lower clock."
        return f"{capped} for a few seconds, while the job measures what a lower clock costs."
    if plan.cap_mhz is None:
        return "At full speed because no lower clock is known to save energy within the budget."
    if plan.bound_reason:
        return f"{capped}, the safe bound for any work, because {plan.bound_reason.value}."
    if card := plan.waits_for:
        return f"{capped}, to just keep up with GPU {card.index} ({card.name}), which sets the pace."
    if plan.cause is Cause.SATURATED:
        return f"{capped}, with a margin, because this work saturates the counter that would show a slowdown."
    saving = 1 - plan.effect.energy_ratio
    energy = f"{abs(saving):.0%} {'less' if saving > 0 else 'more'} energy"
    surplus = ", from budget that it left unspent" if plan.spends_surplus else ""
    takes = "should take" if plan.effect.source is BaselineSource.PROFILE else "takes"
    return f"{capped}, where this work {takes} {energy} for {plan.effect.slowdown:.1%} more time{surplus}."
