"""Before `control` is on, whether it is worth turning on. After, what had been predicted of it."""

from enum import Enum

from msgspec import Struct

from dvfsd.config.records import SlowdownOf
from dvfsd.ledger.ledger import HOUR_S
from dvfsd.ledger.store import Usage
from dvfsd.report.figures import Amount, Rates

# Weekdays and weekends run different work, so it takes a week, less a few hours of restarts.
ENOUGH_HOURS = 160
# Less work than this is a few jobs' start-up, which says nothing even of today.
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


class Outlook(Struct, frozen=True):
    verdict: Verdict
    observed_hours: int  # Those in which anything was observed.
    predicted_low_ratio: float  # Of the observed GPU energy.
    predicted_high_ratio: float
    predicted_host_ratio: Amount | None  # The most that longer runs could add to the host, on the same scale.
    predicted_low_joules_per_year: Amount
    predicted_high_joules_per_year: Amount
    predicted_likely_ratio: float | None = None
    predicted_likely_joules_per_year: Amount | None = None
    provisional_verdict: Verdict | None = None  # While it is too early for the verdict.
    observed_seconds: Amount | None = None  # On the clock. An earlier dvfsd counted only whole hours.


class Outcome(Struct, frozen=True):
    """What to set beside the saving of a period in which `control` was on."""

    presumed_tuned_joules: Amount
    observed_energy_joules: Amount | None = None  # In this period, or if there is none, before it.
    predicted_low_ratio: float | None = None
    predicted_likely_ratio: float | None = None
    predicted_high_ratio: float | None = None


def judge(total: Usage, observed_hours: float, observed_s: float, host_share: float | None) -> Outlook | None:
    if not (total.observed_j and observed_s > 0):
        return None
    low, likely, high = _predicted_shares(total)
    verdict = _verdict(low, (low + high) / 2 if likely is None else likely, high, host_share or 0.0)
    enough = round(observed_hours) >= ENOUGH_HOURS
    joules_per_year = total.observed_j / observed_s * HOUR_S * HOURS_PER_YEAR
    return Outlook(
        verdict=verdict if enough else Verdict.TOO_EARLY,
        provisional_verdict=verdict if not enough and total.observed_busy_s >= PROVISIONAL_BUSY_S else None,
        observed_hours=round(observed_hours),
        observed_seconds=observed_s,
        predicted_low_ratio=low,
        predicted_likely_ratio=likely,
        predicted_high_ratio=high,
        predicted_host_ratio=host_share,
        predicted_low_joules_per_year=low * joules_per_year,
        predicted_likely_joules_per_year=likely and likely * joules_per_year,
        predicted_high_joules_per_year=high * joules_per_year,
    )


def outcome(total: Usage, observed: Usage) -> Outcome:
    if not observed.observed_j:
        return Outcome(total.presumed_tuned_j)
    return Outcome(total.presumed_tuned_j, observed.observed_j, *_predicted_shares(observed))


def host_share(total: Usage, rates: Rates) -> float | None:
    """What the host would draw if all of the observed work ran longer by its whole budget."""
    host_w = rates.host_watts_per_gpu or (total.host_j and total.host_j / total.seconds)
    if not (host_w and total.observed_busy_s and total.observed_j):
        return 0.0 if host_w else None
    # An unlimited budget bounds nothing. The least-energy clock is about half of the top one at its lowest.
    allowed_s = sum(min(total.allowed_s(each), total.slowdown_in(each).uncapped_s) for each in SlowdownOf)
    observed_share = total.observed_busy_s / (total.busy_s - total.delay_s)
    return host_w * allowed_s * observed_share / total.observed_j


def _predicted_shares(total: Usage) -> tuple[float, float | None, float]:
    likely = None if total.range_only_j else total.predicted_likely_j / total.observed_j
    return total.predicted_low_j / total.observed_j, likely, total.predicted_high_j / total.observed_j


def _verdict(low: float, likely: float, high: float, host: float) -> Verdict:
    if low - host >= WORTHWHILE_SHARE:
        return Verdict.YES
    if likely - host >= WORTHWHILE_SHARE:
        return Verdict.LIKELY
    return Verdict.MAYBE if high >= WORTHWHILE_SHARE else Verdict.NO
