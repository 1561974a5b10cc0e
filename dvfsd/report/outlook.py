"""Is `control` worth turning on here? The answer, from what was predicted while dvfsd only observed."""

from collections.abc import Collection
from enum import Enum

from msgspec import Struct

from dvfsd.ledger.store import Usage
from dvfsd.report.figures import Rates

# Weekdays and weekends run different work, so it takes a week, less a few hours of restarts.
ENOUGH_HOURS = 160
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
    observed_hours: int
    predicted_low_ratio: float  # Of the observed GPU energy.
    predicted_high_ratio: float
    predicted_host_ratio: float | None  # The most that longer runs could add to the host, on the same scale.
    predicted_low_joules_per_year: float
    predicted_high_joules_per_year: float


def judge(total: Usage, hours: Collection[Usage], rates: Rates) -> Outlook | None:
    if not total.observed_j:
        return None
    observed_hours = sum(hour.observed_j > 0 for hour in hours)
    low, high = total.predicted_low_j / total.observed_j, total.predicted_high_j / total.observed_j
    host = _host_share(total, rates)
    enough = observed_hours >= ENOUGH_HOURS
    verdict = _verdict(low, high, host or 0.0) if enough else Verdict.TOO_EARLY
    joules_per_year = total.observed_j / observed_hours * HOURS_PER_YEAR
    return Outlook(verdict, observed_hours, low, high, host, low * joules_per_year, high * joules_per_year)


def _verdict(low: float, high: float, host: float) -> Verdict:
    """Observing cannot tell how work takes to a lower clock, so the middle of the range counts too."""
    if low - host >= WORTHWHILE_SHARE:
        return Verdict.YES
    if (low + high) / 2 - host >= WORTHWHILE_SHARE:
        return Verdict.LIKELY
    return Verdict.MAYBE if high >= WORTHWHILE_SHARE else Verdict.NO


def _host_share(total: Usage, rates: Rates) -> float | None:
    """What the host would draw if all of the observed work ran longer by its whole budget."""
    host_w = rates.host_watts_per_gpu or total.host_j / total.seconds
    if not host_w or not total.observed_busy_s:
        return 0.0 if host_w else None
    # An unlimited budget bounds nothing. The least-energy clock is about half of the top one at its lowest.
    budget = min(total.allowed_delay_s / (total.busy_s - total.delay_s), 1.0)
    return host_w * total.observed_busy_s * budget / total.observed_j
