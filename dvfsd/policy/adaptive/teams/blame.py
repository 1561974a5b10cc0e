"""The delay that a GPU suffers from the caps of its job's other GPUs, which may be on other nodes."""

from weakref import WeakKeyDictionary

from dvfsd.estimate.model import Model

# It is asked for at every poll, and changes only when the model is next fitted.
_BY_MODEL: WeakKeyDictionary[Model, float] = WeakKeyDictionary()


def unexplained_slowdown(model: Model) -> float:
    """The delay that this GPU's own caps do not explain, as a share of all of its busy time."""
    if model not in _BY_MODEL:
        # A row that shows no power may have begun before the work did.
        busy = [row for row in model.rows if row.is_busy and row.shows_power]
        own_s = model.time.response.value
        excess_s = sum(row.busy_s - own_s(row.cap_mhz, row.amounts) for row in busy if not row.attributable)
        busy_s = sum(row.busy_s for row in busy)
        _BY_MODEL[model] = max(excess_s / busy_s, 0.0) if busy_s and model.has_reference else 0.0
    return _BY_MODEL[model]
