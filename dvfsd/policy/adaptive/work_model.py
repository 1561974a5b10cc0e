"""The work model: how long any piece of a job's work would take with no cap, and how much energy.

    busy seconds = a x DRAM bytes + b x Tensor Core operations + c x other arithmetic + d x link bytes

Bytes and operations are the same at any clock. So weights that are fitted to the job's references price the
very work that was done under a cap, and no window need resemble another.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations, compress
from statistics import fmean, median, stdev

from msgspec import Struct

from dvfsd.policy.adaptive.evidence import Window
from dvfsd.policy.adaptive.regression import Fit, Vector, regress
from dvfsd.records import Card, WorkClass

FIRST_SCATTER = 0.015  # Assumed of a second of work, until references show otherwise.
OUTLIER = 4.0  # Scatters. A window that lies further out is another kind of work, or a false reading.
COMMON = 0.25  # Of the commonest kind of window. False readings are rarer than this.
DIP_COST = 0.15  # Taking dips to follow the clock overstates the slowdown by about this share of their time.
BLOCK_S = 3.0  # Windows this close together share their errors.
WAITING_SHARE = 0.93  # A GPU that is at most this busy, against the job's busiest, waits for it,
PEER_SHARE = 0.8  # provided that the other is at least this busy.
LOADED_POWER = 0.5  # Of the limit. Under a lighter load the driver may choose a low clock by itself.
IDLE_POWER = 0.2  # Of the limit: an idle context's power, until it has been seen.
POWER_LAG = 16.0  # The power of a window that is half busy scatters about four times as much.
POWER_SCATTER = 0.02  # Of the highest power seen. Assumed of a second's, until references show otherwise.


class TimeModel(Struct, frozen=True):
    fit: Fit
    scatter: float  # Of one busy second about the fit, allowing for correlation.
    skips_dips: bool  # Then it prices only the time outside them.


class WorkModel(Struct, frozen=True):
    references: Sequence[Window]
    joint: bool  # Whether they were taken on all of the job's nodes at once.
    time: TimeModel | None  # None when no counter follows the work, or no reference was joint.
    energy: Fit
    power_scatter_w: float
    mix: Vector  # The mean amounts in a busy second.
    clocks: Sequence[tuple[int, float]]  # Each clock held with no cap, and its share of the busy time.
    own_share: float  # Of the job's busy time. Below 1 for a GPU that waits for another.
    own_share_error: float
    saturated_share: float  # Of the busy time.
    classes: Sequence[WorkClass]  # The commonest first.

    @property
    def load(self) -> float:
        return sum(self.mix) or self.own_share

    @property
    def reference_mhz(self) -> float:
        return sum(mhz * share for mhz, share in self.clocks)

    @property
    def busy_w(self) -> float:
        return self.energy.weights[0]

    @property
    def waits(self) -> bool:
        """Whether the GPU regularly waits for something, idle or spinning."""
        return self.own_share < 1 or bool(self.time and not self.time.skips_dips)

    def safe_bound(self, cap_mhz: int | None) -> float:
        """The most that a cap can slow the work, which is as much as it slows the clock."""
        return sum(share * (mhz / cap_mhz - 1) for mhz, share in self.clocks if cap_mhz and mhz > cap_mhz)


def job_time_s(window: Window, own_share: float) -> float:
    """The time that counts. A GPU that waits may take longer, as long as the job does not."""
    return max(window.work.busy_s, window.peer_busy_s) if own_share < 1 else window.work.busy_s


def amounts_of(window: Window, skips_dips: bool) -> Vector:
    return (window.work.steady_amounts if skips_dips else window.work.amounts) or ()


def energy_terms(work_s: float, idle_s: float, amounts: Vector | None, mix: Vector) -> Vector:
    """Energy goes by busy and idle time, and by how the amounts differ from the usual mix."""
    usual = [work_s * each for each in mix]
    return [work_s, idle_s, *(amount - each for amount, each in zip(amounts or usual, usual, strict=True))]


def fit_work_model(references: Sequence[Window], card: Card) -> WorkModel | None:
    """None until a reference has seen some work."""
    joint = [window for window in references if window.joint and window.work.is_busy]
    busy = joint or [window for window in references if window.work.is_busy]
    if not busy:
        return None
    own_share, own_share_error = _own_share(joint)
    signalled = [window for window in busy if window.work.amounts]
    total_s = sum(window.work.busy_s / own_share for window in signalled)
    amounts = zip(*(window.work.amounts or () for window in signalled), strict=True)
    mix = [sum(column) / total_s for column in amounts]
    limit_w = card.default_power_limit_w or max(window.work.power_w for window in busy)
    idle = [window for window in references if not window.work.is_busy]
    energy, power_scatter_w = _fit_energy(busy + idle, own_share, mix, limit_w)
    saturated_s = sum(window.work.saturated_share * window.work.busy_s for window in busy)
    classes = Counter(window.work_class for window in busy if window.work_class is not WorkClass.IDLE)
    return WorkModel(
        references=references,
        joint=bool(joint),
        time=_best_time_model(signalled, own_share, mix) if joint and signalled else None,
        energy=energy,
        power_scatter_w=power_scatter_w,
        mix=mix,
        clocks=_clocks(busy, card, limit_w),
        own_share=own_share,
        own_share_error=own_share_error,
        saturated_share=saturated_s / sum(window.work.busy_s for window in busy),
        classes=[each for each, _ in classes.most_common()] or [WorkClass.UNKNOWN],
    )


def _own_share(windows: Sequence[Window]) -> tuple[float, float]:
    shares = [
        each.work.busy_s / each.peer_busy_s
        for each in windows
        if each.peer_busy_s >= PEER_SHARE * each.work.seconds
    ]
    if len(shares) < 2:
        return 1.0, 0.0
    share, error = fmean(shares), stdev(shares) / math.sqrt(len(shares))
    return (share, error) if share + 2 * error <= WAITING_SHARE else (1.0, 0.0)


def _clocks(windows: Sequence[Window], card: Card, limit_w: float) -> list[tuple[int, float]]:
    seconds: dict[int, float] = defaultdict(float)
    for work in (window.work for window in windows):
        loaded = work.throttles or work.power_w >= LOADED_POWER * limit_w
        for mhz in work.clocks_mhz:
            held_mhz = mhz if loaded else max(mhz, card.boost_sm_mhz or max(card.clocks_mhz, default=0))
            seconds[held_mhz] += work.busy_s / len(work.clocks_mhz)
    total_s = sum(seconds.values())
    return [(mhz, each / total_s) for mhz, each in seconds.items()]


def _best_time_model(windows: Sequence[Window], own_share: float, mix: Vector) -> TimeModel:
    """Dips that come at random are other work, and are best skipped. Regular waits for a peer average out."""
    steady = _fit_time(windows, own_share, skips_dips=True)
    dip_share = fmean(window.work.dip_share for window in windows)
    if not dip_share or not any(window.peer_busy_s for window in windows):
        return steady
    whole = _fit_time(windows, own_share, skips_dips=False)
    return whole if whole.fit.error(mix) < steady.fit.error(mix) + DIP_COST * dip_share else steady


def _fit_time(windows: Sequence[Window], own_share: float, *, skips_dips: bool) -> TimeModel:
    """Fit all windows, and then again without those that the model of the others cannot explain."""
    times_s = [window.work.busy_s / own_share for window in windows]
    rows = [amounts_of(window, skips_dips) for window in windows]
    scatter = FIRST_SCATTER
    fit, misses, fitted = _fit_weights(rows, times_s, scatter)
    if len(windows) > 2 and skips_dips:
        # Gaps between pairs give a scale that holds even when half of the windows are of another kind.
        gaps = sorted(abs(one - other) for one, other in combinations(misses, 2))
        reach = OUTLIER * max(2.2 * gaps[len(gaps) // 4], FIRST_SCATTER)
        # Of the common kinds, the model prices the one that the counters show the most of.
        support = {one: sum(abs(one - other) <= reach / 2 for other in misses) for one in misses}
        centre = min(one for one in misses if support[one] >= COMMON * max(support.values()))
        centre = median(miss for miss in misses if abs(miss - centre) <= reach)
        kept = [abs(miss - centre) <= reach for miss in misses]
        windows, rows, times_s = (
            list(compress(windows, kept)),
            list(compress(rows, kept)),
            list(compress(times_s, kept)),
        )
        fit, misses, fitted = _fit_weights(rows, times_s, reach / OUTLIER)
    scatter = _scatter(windows, misses, fitted, FIRST_SCATTER)
    fit, misses, fitted = _fit_weights(rows, times_s, scatter)
    return TimeModel(fit, _scatter(windows, misses, fitted, FIRST_SCATTER), skips_dips)


def _fit_weights(rows: Sequence[Vector], times_s: Vector, scatter: float) -> tuple[Fit, Vector, float]:
    """The fit, each row's miss as of one busy second, and the number of weights that the data decided."""
    totals = [sum(column) for column in zip(*rows, strict=True)]
    # Amounts are seconds at the card's peak rate, so the first guess is one weight for all of them. A term
    # near zero then cannot earn a huge weight, and one that the references never showed earns none.
    guess = sum(times_s) / sum(totals)
    guesses = [guess if total else 0.0 for total in totals]
    guess_errors, errors = [guess] * len(totals), [scatter * math.sqrt(time_s) for time_s in times_s]
    fit = regress(rows, times_s, errors, guesses, guess_errors)
    for _ in totals:
        if (least := min(fit.weights)) >= -1e-6 * guess:
            break
        negative = fit.weights.index(least)
        guesses[negative], guess_errors[negative] = 0.0, 1e-9 * guess
        fit = regress(rows, times_s, errors, guesses, guess_errors)
    fit = Fit([weight * sum(times_s) / fit.value(totals) for weight in fit.weights], fit.covariance)
    misses = [(each - fit.value(row)) / math.sqrt(each) for row, each in zip(rows, times_s, strict=True)]
    return fit, misses, sum((fit.error(row) / error) ** 2 for row, error in zip(rows, errors, strict=True))


def _fit_energy(
    windows: Sequence[Window], own_share: float, mix: Vector, limit_w: float
) -> tuple[Fit, float]:
    times_s = [job_time_s(window, own_share) for window in windows]
    rows = [
        energy_terms(time_s, window.work.seconds - time_s, window.work.amounts if mix else None, mix)
        for window, time_s in zip(windows, times_s, strict=True)
    ]
    guesses = [limit_w / 2, IDLE_POWER * limit_w, *(0.0 for _ in mix)]
    guess_errors = [limit_w, IDLE_POWER * limit_w / 4, *(limit_w / 2 for _ in mix)]
    # Power lags the work, so a window in which work starts or stops says less than one that is all alike.
    shares = (time_s / window.work.seconds for window, time_s in zip(windows, times_s, strict=True))
    trust = [1 / math.hypot(1, POWER_LAG * share * (1 - share)) for share in shares]
    rows = [[term * each for term in row] for row, each in zip(rows, trust, strict=True)]
    energies_j = [window.work.energy_j * each for window, each in zip(windows, trust, strict=True)]
    scatter_w = first_w = POWER_SCATTER * max(window.work.power_w for window in windows)
    for _ in range(2):
        fit = regress(rows, energies_j, [scatter_w] * len(rows), guesses, guess_errors)
        misses = [energy_j - fit.value(row) for row, energy_j in zip(rows, energies_j, strict=True)]
        scatter_w = _scatter(windows, misses, sum((fit.error(row) / scatter_w) ** 2 for row in rows), first_w)
    return fit, scatter_w


def _scatter(windows: Sequence[Window], misses: Vector, fitted: float, assumed: float) -> float:
    """The larger of the scatters of single windows and of blocks, since neighbours may err alike.

    `fitted` is the number of weights that the data decided. The assumed scatter counts as one more miss.
    """
    blocks: list[list[float]] = []
    start_s = -math.inf
    for window, miss in zip(windows, misses, strict=True):
        if abs(window.end_s - start_s) > BLOCK_S:
            start_s = window.end_s
            blocks.append([])
        blocks[-1].append(miss)
    pooled = [sum(block) / math.sqrt(len(block)) for block in blocks]
    return max(
        math.sqrt((assumed**2 + sum(miss**2 for miss in each)) / (1 + max(len(each) - fitted, 0)))
        for each in (misses, pooled)
    )
