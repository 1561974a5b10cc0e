"""The work model: how long any piece of a job's work would take with no cap, and how much energy.

    busy seconds = a x DRAM bytes + b x Tensor Core operations + c x other arithmetic + d x link bytes

Bytes and operations are the same at any clock. So weights that are fitted to the job's references price the
very work that was done under a cap, and no window need resemble another.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean, median, stdev

from msgspec import Struct

from dvfsd.policy.adaptive.evidence import Window
from dvfsd.policy.adaptive.regression import Fit, Row, Vector, regress, totals_of
from dvfsd.records import Card, WorkClass

FIRST_SCATTER = 0.015  # Assumed of a second's time and power, until references show otherwise.
OUTLIER = 4.0  # Scatters. A window that lies further out is another kind of work, or a false reading.
COMMON = 0.2  # Of the windows. False readings are rarer than this.
DIP_COST = 0.15  # Taking dips to follow the clock overstates the slowdown by about this share of their time.
WAITING_SHARE = 0.93  # A GPU that is at most this busy, against the job's busiest, waits for it,
PEER_SHARE = 0.8  # provided that the other is at least this busy.
LOADED_POWER = 0.5  # Of the limit. Under a lighter load the driver may choose a low clock by itself.
IDLE_POWER = 0.2  # Of the limit: an idle context's power, until it has been seen.
POWER_LAG = 16.0  # The power of a window that is half busy scatters about four times as much.


class WorkModel(Struct, frozen=True):
    references: Sequence[Window]
    joint: bool  # Whether they were taken on all of the job's nodes at once.
    time: Fit | None  # None when no counter follows the work, or no reference was joint.
    skips_dips: bool  # Then it prices only the time outside them.
    energy: Fit
    mix: Vector  # The mean amounts in a busy second.
    clocks: Mapping[int, float]  # Each clock held with no cap, and its share of the busy time.
    reference_mhz: float  # Their mean.
    own_share: float  # Of the job's busy time. Below 1 for a GPU that waits for another.
    saturated_share: float  # Of the busy time.
    classes: Sequence[WorkClass]  # The commonest first.

    @property
    def load(self) -> float:
        return sum(self.mix) or self.own_share

    def safe_bound(self, cap_mhz: int | None) -> float:
        """The most that a cap can slow the work, which is as much as it slows the clock."""
        return sum(
            part * (mhz / cap_mhz - 1) for mhz, part in self.clocks.items() if cap_mhz and mhz > cap_mhz
        )

    def worst_bound(self, cap_mhz: int | None) -> float:
        """The same for the work that ran fastest, of which the references may show too little."""
        return max(max(self.clocks) / cap_mhz - 1, 0.0) if cap_mhz else 0.0


def job_time_s(window: Window, own_share: float) -> float:
    """The time that counts. A GPU that waits may take longer, as long as the job does not."""
    return max(window.work.busy_s, window.peer_busy_s) if own_share < 1 else window.work.busy_s


def amounts_of(window: Window, skips_dips: bool) -> Vector:
    return (window.work.steady_amounts if skips_dips else window.work.amounts) or ()


def energy_terms(work_s: float, idle_s: float, amounts: Vector | None, mix: Vector) -> Vector:
    """Energy goes by busy and idle time, and by how the work differs from the usual mix or shows none."""
    unusual = [amounts[i] - work_s * usual if amounts else 0.0 for i, usual in enumerate(mix)]
    return [work_s, idle_s, work_s if mix and not amounts else 0.0, *unusual]


def fit_work_model(references: Sequence[Window], card: Card) -> WorkModel | None:
    """None until a reference has seen some work."""
    joint = [window for window in references if window.joint and window.work.is_busy]
    if not (busy := joint or [window for window in references if window.work.is_busy]):
        return None
    own_share, signalled = _own_share(joint), [window for window in busy if window.work.amounts]
    total_s = sum(window.work.busy_s / own_share for window in signalled)
    mix = [total / total_s for total in totals_of(window.work.amounts or () for window in signalled)]
    limit_w = card.default_power_limit_w or max(window.work.power_w for window in busy)
    idle, clocks = [window for window in references if not window.work.is_busy], _clocks(busy, card, limit_w)
    time, skips_dips = _best_time_fit(signalled, own_share, mix) if joint and signalled else (None, True)
    classes = Counter(window.work_class for window in busy if window.work_class is not WorkClass.IDLE)
    return WorkModel(
        references=references,
        joint=bool(joint),
        time=time,
        skips_dips=skips_dips,
        energy=_fit_energy(busy + idle, own_share, mix, limit_w),
        mix=mix,
        clocks=clocks,
        reference_mhz=sum(mhz * share for mhz, share in clocks.items()),
        own_share=own_share,
        saturated_share=saturated_share(busy),
        classes=[each for each, _ in classes.most_common()] or [WorkClass.UNKNOWN],
    )


def saturated_share(windows: Sequence[Window]) -> float:
    return sum(e.work.saturated_share * e.work.busy_s for e in windows) / sum(e.work.busy_s for e in windows)


def _own_share(windows: Sequence[Window]) -> float:
    shares = [e.work.busy_s / e.peer_busy_s for e in windows if e.peer_busy_s >= PEER_SHARE * e.work.seconds]
    waits = len(shares) > 1 and fmean(shares) + 2 * stdev(shares) / math.sqrt(len(shares)) <= WAITING_SHARE
    return fmean(shares) if waits else 1.0


def _clocks(windows: Sequence[Window], card: Card, limit_w: float) -> dict[int, float]:
    shares: dict[int, float] = defaultdict(float)
    total_s = sum(window.work.busy_s for window in windows)
    for work in (window.work for window in windows):
        loaded = work.throttles or work.power_w >= LOADED_POWER * limit_w
        for mhz in work.clocks_mhz:
            held_mhz = mhz if loaded else max(mhz, card.boost_sm_mhz or max(card.clocks_mhz, default=0))
            shares[held_mhz] += work.busy_s / total_s / len(work.clocks_mhz)
    return shares


def _best_time_fit(windows: Sequence[Window], own_share: float, mix: Vector) -> tuple[Fit, bool]:
    """Dips that come at random are other work, and are best skipped. Regular waits for a peer average out."""

    def rows(skips_dips: bool) -> list[Row]:
        times = ((window, window.work.busy_s / own_share) for window in windows)
        return [Row(e.end_s, amounts_of(e, skips_dips), time_s, math.sqrt(time_s)) for e, time_s in times]

    steady, dip_share = _fit_time(_of_one_kind(rows(True))), fmean(e.work.dip_share for e in windows)
    if dip_share and any(window.peer_busy_s for window in windows):
        whole = _fit_time(rows(False))
        if whole.error(mix) < steady.error(mix) + DIP_COST * dip_share:
            return whole, False
    return steady, True


def _of_one_kind(rows: Sequence[Row]) -> Sequence[Row]:
    """Of the common kinds of work that no one price fits, that which the counters show the most of."""
    if len(rows) < 3:
        return rows
    misses = list(map(_fit_time(rows).miss, rows))
    # Rousseeuw and Croux's Qn: a scatter that holds even when half of the windows are of another kind.
    gaps = sorted(abs(one - other) for one, other in combinations(misses, 2))
    reach = OUTLIER * max(2.2 * gaps[len(gaps) // 4], FIRST_SCATTER)
    low = sorted(misses)[round(COMMON * len(misses))]
    centre = median(miss for miss in misses if abs(miss - low) <= reach)
    return [row for row, miss in zip(rows, misses, strict=True) if abs(miss - centre) <= reach]


def _fit_time(rows: Sequence[Row]) -> Fit:
    totals, total_s = totals_of(row.terms for row in rows), sum(row.target for row in rows)
    # Amounts are seconds at the card's peak rate, so the first guess is one weight for all of them. A term
    # near zero then cannot earn a huge weight, and one that the references never showed earns none.
    guess = total_s / sum(totals)
    guesses, errors = [guess if total else 0.0 for total in totals], [guess] * len(totals)
    for _ in totals:
        fit = regress(rows, guesses, errors, FIRST_SCATTER)
        if (least := min(fit.weights)) >= -1e-6 * guess:
            break
        guesses[fit.weights.index(least)], errors[fit.weights.index(least)] = 0.0, 1e-9 * guess
    return fit._replace(weights=[weight * total_s / fit.value(totals) for weight in fit.weights])


def _fit_energy(windows: Sequence[Window], own_share: float, mix: Vector, limit_w: float) -> Fit:
    rows = []
    for window, work in ((each, each.work) for each in windows):
        time_s = job_time_s(window, own_share)
        terms, share = energy_terms(time_s, work.seconds - time_s, work.amounts, mix), time_s / work.seconds
        # Power lags the work, so a window in which work starts or stops says less than one that is all alike.
        rows.append(Row(window.end_s, terms, work.energy_j, math.hypot(1, POWER_LAG * share * (1 - share))))
    guesses = [limit_w / 2, IDLE_POWER * limit_w, 0.0, *(0.0 for _ in mix)]
    errors = [limit_w, IDLE_POWER * limit_w / 4, limit_w / 2, *(limit_w / 2 for _ in mix)]
    return regress(rows, guesses, errors, FIRST_SCATTER * max(window.work.power_w for window in windows))
