"""The delay that a GPU suffers from the caps of its job's other GPUs, which may be on other nodes."""

from weakref import WeakKeyDictionary

from dvfsd.estimate.curve import Curve
from dvfsd.estimate.model import Model
from dvfsd.estimate.rows import Row
from dvfsd.policy.choose import busy_share_of_measure, likely_slowdown, upper_slowdown

# It is asked for at every poll, and changes only when the model is next fitted.
_BY_MODEL: WeakKeyDictionary[Model, float] = WeakKeyDictionary()


def unexplained_slowdown(model: Model) -> float:
    """The delay that this GPU's own caps do not explain, as a share of all of its busy time."""
    if model not in _BY_MODEL:
        busy = [row for row in model.rows if row.is_busy and _shows_pace(row)]
        own_s = model.time.response.value
        excess_s = sum(row.busy_s - own_s(row.cap_mhz, row.amounts) for row in busy if not row.attributable)
        busy_s = sum(row.busy_s for row in busy)
        _BY_MODEL[model] = max(excess_s / busy_s, 0.0) if busy_s and model.has_reference else 0.0
    return _BY_MODEL[model]


def _shows_pace(row: Row) -> bool:
    """A row that shows no power may have begun before the work did, unless it only waited for capped GPUs."""
    return row.shows_power or not (row.attributable or row.cap_mhz)


def charges_on_one_node(by_others: float, curve: Curve, cap_mhz: int | None) -> tuple[float, float]:
    """A cap is charged its upper estimate or, if that is more, its likeliest one plus what others cause."""
    with_others = likely_slowdown(curve, cap_mhz) + by_others * busy_share_of_measure(curve)
    charge = max(upper_slowdown(curve, cap_mhz), with_others)
    return charge, charge
