"""Runs the estimator on two recorded runs of a job, so that its slowdown can be checked by a stopwatch.

One run had no cap on its clock, and the other had one. The estimator infers a cap's slowdown from the GPU's
counters, in windows of about a second. Its curve gives that slowdown for any cap. Until it has measurements,
it goes by the profile, which holds the curves expected of the card's model.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from dvfsd.estimate.curve import Curve
from dvfsd.estimate.estimator import Estimator
from dvfsd.estimate.records import Subject
from dvfsd.estimate.rows import MEMORY_S
from dvfsd.sampler.records import Observation, WorkDone

# A run needs this many busy windows. A window lasts a second and the first is not trusted, so fewer would
# leave the estimate to the profile.
MIN_WINDOWS = 3
# A longer run is thinned to this length, or the estimator would forget the first run during the second.
LONGEST_RUN_S = MEMORY_S / 3

Window = tuple[Observation, WorkDone]


def has_enough_work(run: Iterable[Observation]) -> bool:
    return len(_busy_windows(run)) >= MIN_WINDOWS


def fitted_curve(
    subject: Subject, uncapped: Sequence[Observation], capped: Sequence[Observation], cap_mhz: int
) -> Curve | None:
    """Fit the estimator to a run with no cap and a run under `cap_mhz`, and return its curve.

    The runs may have been made in either order, and any time apart. The result is None if one had too little
    work, or if the estimator saw a change and dropped what it had measured with no cap.
    """
    if not (has_enough_work(uncapped) and has_enough_work(capped)):
        return None
    estimator, now_s = Estimator(subject), 0.0
    for in_force_mhz, run in ((None, uncapped), (cap_mhz, capped)):
        for seen, work in _moved_to(now_s, _busy_windows(run)):
            estimator.add(seen, work, in_force_mhz, job_busy_s=work.busy_s, attributable=True)
            now_s = seen.end_s
    estimator.refit()
    return estimator.curve if estimator.model.has_reference else None


def _busy_windows(run: Iterable[Observation]) -> list[Window]:
    return [(seen, seen.work) for seen in run if seen.work and seen.work.is_busy]


def _moved_to(start_s: float, windows: Sequence[Window]) -> Iterator[Window]:
    """The run as if it had begun at this time. Of a long one, windows are taken evenly throughout."""
    (first, first_work), (last, _) = windows[0], windows[-1]
    began_s = first.end_s - first_work.seconds
    stride = math.ceil((last.end_s - began_s) / LONGEST_RUN_S)
    for seen, work in windows[::stride]:
        end_s = start_s + (seen.end_s - began_s) / stride
        yield replace(seen, start_s=end_s - seen.window_s, end_s=end_s), work
