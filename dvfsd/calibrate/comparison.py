"""Comparing the estimated slowdown with a stopwatch's, for `calibrate`, `verify` and the benchmarks.

The daemon estimates a cap's slowdown from the GPU's counters alone, as a likeliest and an upper figure. A
card's terms are its settings, and its profile holds the curves that the estimator starts from.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.config.matching import for_card
from dvfsd.config.profiles import load_profiles
from dvfsd.config.records import SlowdownOf
from dvfsd.config.schema import Config
from dvfsd.estimate.compare import fitted_curve, has_enough_work
from dvfsd.gpu.records import Card, Lever
from dvfsd.policy.records import Terms
from dvfsd.sampler.records import Observation

TOO_SHORT = "a run had under about 3 s of work"
WORK_CHANGED = "the estimator took the work to have changed, and dropped what it had seen with no cap"


class Comparison(Struct, frozen=True):
    """One cap's slowdown, as measured and as estimated. With no estimate, the remark says why."""

    workload: str
    cap_mhz: int
    measured_ratio: float
    likeliest_ratio: float | None = None
    upper_ratio: float | None = None
    remark: str = ""


class Accuracy(Struct, frozen=True):
    """How close the estimates came to the stopwatch, over the comparisons that have an estimate."""

    compared: int
    covered: int  # Those whose upper estimate is at least the measured slowdown.
    mean_error_ratio: float
    worst_error_ratio: float

    @property
    def coverage(self) -> float:
        return self.covered / self.compared


def terms_on_file(card: Card, config: Config) -> Terms:
    """The card's terms, with the profile that the daemon would give it, for the estimator to start from.

    The lever is always locked clocks, whatever is configured. The estimator uses it only to tell whether a
    power limit stands in for a cap.
    """
    return Terms(card, load_profiles(config).for_card(card, for_card(config, card)), Lever.LOCKED_CLOCKS)


def compare_cap(
    terms: Terms,
    workload: str,
    cap_mhz: int,
    measured: float,
    uncapped: Sequence[Observation],
    capped: Sequence[Observation],
    capped_share: float = 1.0,
) -> Comparison:
    """Estimate a cap's slowdown from the observations of two runs, and set it beside the measured one.

    A stopwatch shows run time, so the estimate leaves out the delay that overlaps the host's work. The upper
    estimate adds the slowdown that no counter would show. `capped_share` is the share of the timed run's work
    that was done under the cap.
    """
    curve = fitted_curve(replace(terms, slowdown_of=SlowdownOf.RUN_TIME), uncapped, capped, cap_mhz)
    if curve is None:
        long_enough = has_enough_work(uncapped) and has_enough_work(capped)
        return Comparison(workload, cap_mhz, measured, remark=WORK_CHANGED if long_enough else TOO_SHORT)
    impact, share = curve.at(cap_mhz), capped_share * busy_share(uncapped)
    # `slowdown` is a share of busy time. `overlap` is the part of that delay which adds no run time.
    likeliest = impact.slowdown * (1 - impact.overlap)
    upper = curve.upper(cap_mhz) * (1 - impact.least_overlap)
    return Comparison(workload, cap_mhz, measured, share * likeliest, share * upper)


def busy_share(run: Sequence[Observation]) -> float:
    busy_s = total_s = 0.0
    for seen in run:
        if seen.work:
            # The first window may reach back into the pause before the run.
            seconds = min(seen.work.seconds, seen.end_s - run[0].start_s)
            busy_s, total_s = busy_s + min(seen.work.busy_s, seconds), total_s + seconds
    return busy_s / total_s if total_s else 0.0


def accuracy(comparisons: Iterable[Comparison]) -> Accuracy | None:
    """Sum up the estimates' errors, or return None if nothing was estimated."""
    errors, covered = [], 0
    for each in comparisons:
        if each.likeliest_ratio is not None and each.upper_ratio is not None:
            errors.append(abs(each.likeliest_ratio - each.measured_ratio))
            covered += each.upper_ratio >= each.measured_ratio
    return Accuracy(len(errors), covered, fmean(errors), max(errors)) if errors else None
