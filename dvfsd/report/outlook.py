"""Whether `control` is worth turning on and, once it is on, what had been predicted of it.

In mode `control` dvfsd lowers GPU clocks. In mode `observe` it changes nothing, and predicts a low, a likely
and a high saving. The host is the rest of the node, which draws power for longer when work is slowed. Tuned
time is that in which dvfsd chose the clock, and held time that in which it had to leave full speed.
"""

from enum import Enum

from msgspec import Struct

from dvfsd.config.records import SlowdownOf
from dvfsd.ledger.ledger import HOUR_S
from dvfsd.ledger.store import Usage
from dvfsd.report.figures import Amount, Rates

# Weekdays and weekends run different work, so a verdict takes a week, less a few hours for restarts.
ENOUGH_HOURS = 160
# Less work than this may be only a few jobs' start-up, which is too little even for a provisional verdict.
PROVISIONAL_BUSY_S = HOUR_S
# A saving is only estimated to within a point or two, so a smaller one could not be told from none.
WORTHWHILE_SHARE = 0.03
HOURS_PER_YEAR = 8766


class Verdict(str, Enum):
    TOO_EARLY = "too_early"
    YES = "yes"
    LIKELY = "likely"
    MAYBE = "maybe"
    NO = "no"


class Observed(Struct, frozen=True):
    """What a verdict needs to know of the observed work, beside its sums."""

    hours: float  # The number of hours in which anything was observed.
    seconds: float  # The time on the clock that was observed in those hours.
    most_host_j: float | None  # The most that longer runs could add to the host's energy, if that is known.


class Outlook(Struct, frozen=True):
    """What `control` is predicted to save. Each ratio is a share of the observed GPU energy."""

    verdict: Verdict
    observed_hours: int
    predicted_low_ratio: float
    predicted_high_ratio: float
    predicted_host_ratio: Amount | None
    predicted_low_joules_per_year: Amount
    predicted_high_joules_per_year: Amount
    predicted_likely_ratio: float | None = None
    predicted_likely_joules_per_year: Amount | None = None
    provisional_verdict: Verdict | None = None  # Only while it is too early for the verdict.
    observed_seconds: Amount | None = None
    predicted_host_joules: Amount | None = None


class Outcome(Struct, frozen=True):
    """The prediction to set beside the saving of a period in which `control` was on."""

    presumed_tuned_joules: Amount  # Energy from an older history, which did not tell tuned from held time.
    observed_energy_joules: Amount | None = None  # In this period or, if it has none, before it.
    predicted_low_ratio: float | None = None
    predicted_likely_ratio: float | None = None
    predicted_high_ratio: float | None = None
    predicted_low_joules: Amount | None = None
    predicted_likely_joules: Amount | None = None
    predicted_high_joules: Amount | None = None


def judge(total: Usage, observed: Observed) -> Outlook | None:
    """The verdict on the observed work, with its saving scaled to a year. None if nothing was observed."""
    if not (total.observed_j and observed.seconds > 0):
        return None
    low, likely, high = _predicted_shares(total)
    host = None if observed.most_host_j is None else observed.most_host_j / total.observed_j
    verdict = _verdict(low, likely, high, host or 0.0)
    enough = round(observed.hours) >= ENOUGH_HOURS
    joules_per_year = total.observed_j / observed.seconds * HOUR_S * HOURS_PER_YEAR
    return Outlook(
        verdict=verdict if enough else Verdict.TOO_EARLY,
        provisional_verdict=verdict if not enough and total.observed_busy_s >= PROVISIONAL_BUSY_S else None,
        observed_hours=round(observed.hours),
        observed_seconds=observed.seconds,
        predicted_low_ratio=low,
        predicted_likely_ratio=likely,
        predicted_high_ratio=high,
        predicted_host_ratio=host,
        predicted_host_joules=observed.most_host_j,
        predicted_low_joules_per_year=low * joules_per_year,
        predicted_likely_joules_per_year=likely * joules_per_year,
        predicted_high_joules_per_year=high * joules_per_year,
    )


def outcome(total: Usage, before: Usage) -> Outcome:
    """The prediction for the period's observed work or, if it has none, for that from `before` it."""
    observed = total if total.observed_j else before
    if not observed.observed_j:
        return Outcome(total.presumed_tuned_j)
    predicted_j = observed.predicted_low_j, observed.predicted_likely_j, observed.predicted_high_j
    return Outcome(total.presumed_tuned_j, observed.observed_j, *_predicted_shares(observed), *predicted_j)


def most_host_energy_j(total: Usage, rates: Rates) -> float | None:
    """What the host would use if all of the observed work ran longer by its whole budget."""
    # The power that is configured now, or else the mean of that which was recorded.
    host_w = rates.host_watts_per_gpu or (total.host_j and total.host_j / total.seconds)
    if not (host_w and total.observed_busy_s):
        return 0.0 if host_w else None
    # Even under an unlimited budget, work takes at most twice as long: the clock that uses the least
    # energy is never much below half of the top clock.
    allowed_s = sum(min(total.allowed_s(each), total.slowdown_in(each).uncapped_s) for each in SlowdownOf)
    # The budgets' allowance covers all of the work, so only the observed work's share of it counts.
    observed_share = total.observed_busy_s / (total.busy_s - total.delay_s)
    return host_w * allowed_s * observed_share


def _predicted_shares(sums: Usage) -> tuple[float, float, float]:
    """The low, likely and high savings, as shares of the observed energy."""
    observed_j = sums.observed_j
    return (
        sums.predicted_low_j / observed_j,
        sums.predicted_likely_j / observed_j,
        sums.predicted_high_j / observed_j,
    )


def _verdict(low: float, likely: float, high: float, host: float) -> Verdict:
    """Judge the predicted savings. `host` is the most that the host's longer runs could take back."""
    if low - host >= WORTHWHILE_SHARE:
        return Verdict.YES
    if likely - host >= WORTHWHILE_SHARE:
        return Verdict.LIKELY
    return Verdict.MAYBE if high >= WORTHWHILE_SHARE else Verdict.NO
