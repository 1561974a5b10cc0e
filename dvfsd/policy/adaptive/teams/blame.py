"""The delay that a GPU suffers from the caps of its job's other GPUs, which may be on other nodes.

A row of the model holds a second or two of work under one cap. It is attributable if no other GPU's cap can
have slowed it, and the model is fitted to those rows alone. What the other rows took beyond that fit is put
down to the other GPUs.
"""

from statistics import median
from weakref import WeakKeyDictionary

from dvfsd.estimate.curve import Curve
from dvfsd.estimate.model import Model
from dvfsd.estimate.rows import Row
from dvfsd.policy.choose import likely_slowdown

RECENT_ROWS = 10  # This many rows make about the time from one round's probes to the next reference.

# It is asked for at every poll, and changes only when the model is next fitted.
_BY_MODEL: WeakKeyDictionary[Model, float] = WeakKeyDictionary()


def unexplained_slowdown(model: Model) -> float:
    """The delay that this GPU's own caps do not explain, as a share of all of its busy time."""
    if model not in _BY_MODEL:
        busy = [row for row in model.rows if row.is_busy and _is_fair_sample(row)]
        own_s = model.time.response.value
        excess_s = sum(row.busy_s - own_s(row.cap_mhz, row.amounts) for row in busy if not row.attributable)
        busy_s = sum(row.busy_s for row in busy)
        _BY_MODEL[model] = max(excess_s / busy_s, 0.0) if busy_s and model.has_reference else 0.0
    return _BY_MODEL[model]


def recent_slowdown(curve: Curve) -> float:
    """The job's slowdown in its latest rows that any GPU may have slowed, in the measure of its budget.

    It is their median, since another node's deeper probe slows a few of them far more.
    """
    model, scale = curve.model, curve.busy_share_of_measure
    rows = [row for row in model.rows if row.is_busy and _is_fair_sample(row) and not row.attributable]
    if not (len(rows) >= RECENT_ROWS and model.has_reference):
        return 0.0

    def slowdown(row: Row) -> float:
        # This is a share of the slowed time, and so a little less than one of the uncapped time would be.
        by_others = 1 - model.time.response.value(row.cap_mhz, row.amounts) / row.busy_s
        return likely_slowdown(curve, row.cap_mhz) + by_others * scale

    return median(map(slowdown, rows[-RECENT_ROWS:]))


def _is_fair_sample(row: Row) -> bool:
    """Whether the row's busy time is typical of the job.

    A row whose power is atypical is left out, since it began before the work did or the work has changed.
    But an uncapped row that is not attributable is kept once the work is under way. Its GPU may have waited
    for capped ones, which lowers its power, and that wait is the delay to be measured.
    """
    return row.shows_power or (row.shows_progress and not (row.attributable or row.cap_mhz))
