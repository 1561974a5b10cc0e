"""Curves of power and time against the clock."""

from bisect import bisect_left
from collections.abc import Sequence

from dvfsd.config.records import CurvePoint
from dvfsd.gpu.records import Card

# A slope is taken over at least this share of a curve's top clock. Over less it is mostly noise.
MIN_SLOPE_SHARE = 0.05


def top_clock_mhz(card: Card) -> int | None:
    return card.clocks_mhz[-1] if card.clocks_mhz else card.max_sm_mhz


def point_at(curve: Sequence[CurvePoint], sm_mhz: int) -> CurvePoint:
    """Interpolate. Beyond either end, assume that a lower clock saves nothing more."""
    above = bisect_left(curve, sm_mhz, key=lambda point: point.sm_mhz)
    if above == len(curve):
        return CurvePoint(sm_mhz, curve[-1].relative_power, curve[-1].relative_time)
    high = curve[above]
    if above == 0:
        # Below the curve, assume the worst: power stays the same, and time grows as the clock falls.
        return CurvePoint(sm_mhz, high.relative_power, high.relative_time * high.sm_mhz / max(sm_mhz, 1))
    return _on_line(curve[above - 1], high, sm_mhz)


def end_at(curve: Sequence[CurvePoint], top_mhz: int) -> tuple[CurvePoint, ...]:
    """Cut or extend a curve to a card's top clock, and make it relative to that clock."""
    last = curve[-1]
    if top_mhz > last.sm_mhz and len(curve) > 1:
        before_mhz = min(curve[-2].sm_mhz, round((1 - MIN_SLOPE_SHARE) * last.sm_mhz))
        before = point_at(curve, max(before_mhz, curve[0].sm_mhz))
        power = max(last.relative_power, _on_line(before, last, top_mhz).relative_power)
        # The share of the time that followed the clock over the last step goes on doing so.
        step = last.sm_mhz / before.sm_mhz - 1
        # `bound` is that share, in the model time = (1 - bound) + bound / relative clock.
        bound = min(max((before.relative_time / last.relative_time - 1) / step, 0), 1)
        top = CurvePoint(top_mhz, power, last.relative_time * (1 - bound + bound * last.sm_mhz / top_mhz))
    else:
        top = point_at(curve, top_mhz)
    return tuple(
        CurvePoint(p.sm_mhz, p.relative_power / top.relative_power, p.relative_time / top.relative_time)
        for p in (*(point for point in curve if point.sm_mhz < top_mhz), top)
    )


def _on_line(low: CurvePoint, high: CurvePoint, sm_mhz: int) -> CurvePoint:
    along = (sm_mhz - low.sm_mhz) / (high.sm_mhz - low.sm_mhz)
    return CurvePoint(
        sm_mhz,
        low.relative_power + along * (high.relative_power - low.relative_power),
        low.relative_time + along * (high.relative_time - low.relative_time),
    )
