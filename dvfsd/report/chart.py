"""Bar charts in inline SVG. Colours and fills come from the page's style sheet, by origin."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from msgspec import Struct

from dvfsd.report.wording import Origin

WIDTH, HEIGHT = 480, 220
LEFT, RIGHT, TOP, BOTTOM = 52, 28, 10, 24  # Room for the labels.
WIDEST_BAR = 36
MOST_TICKS = 5
MOST_LABELS = 4

# Hatching and dashes tell the origins apart in grey print and to the colour-blind.
PATTERNS = (
    '<svg width="0" height="0" aria-hidden="true"><pattern id="hatch" width="5" height="5" '
    'patternUnits="userSpaceOnUse" patternTransform="rotate(45)"><rect class="tint" width="5" height="5"/>'
    '<rect class="ink" width="2.5" height="5"/></pattern></svg>'
)


class Bar(Struct, frozen=True):
    slot: int
    origin: Origin
    low: float
    high: float
    hint: str


def bar_chart(description: str, labels: Sequence[str], bars: Sequence[Bar]) -> str:
    """Each label names a slot. Bars of different origins stand side by side in it, and never stack."""
    ticks = _ticks([0.0, *(end for bar in bars for end in (bar.low, bar.high))])
    shapes = "".join([*_axes(labels, ticks), *_bars(len(labels), bars, ticks)])
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(description)}">{shapes}</svg>'


def _ticks(values: Sequence[float]) -> list[float]:
    low, high = min(values), max(values)
    if low == high:
        return [0.0, 1.0]
    rough = (high - low) / MOST_TICKS
    magnitude = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * magnitude for factor in (1, 2, 5, 10, 20) if factor * magnitude >= rough)
    return [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _y(value: float, ticks: Sequence[float]) -> float:
    return TOP + (ticks[-1] - value) / (ticks[-1] - ticks[0]) * (HEIGHT - TOP - BOTTOM)


def _centre(slot: int, slots: int) -> float:
    return LEFT + (slot + 0.5) / slots * (WIDTH - LEFT - RIGHT)


def _axes(labels: Sequence[str], ticks: Sequence[float]) -> Iterator[str]:
    for tick in ticks:
        y = _y(tick, ticks)
        yield f'<path class="{"grid" if tick else "zero"}" d="M{LEFT} {y:.1f}H{WIDTH - RIGHT}"/>'
        yield f'<text x="{LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{tick:,g}</text>'
    for slot in range(0, len(labels), math.ceil(len(labels) / MOST_LABELS)):
        x = _centre(slot, len(labels))
        yield f'<text x="{x:.1f}" y="{HEIGHT - 6}" text-anchor="middle">{escape(labels[slot])}</text>'


def _bars(slots: int, bars: Sequence[Bar], ticks: Sequence[float]) -> Iterator[str]:
    origins = sorted({bar.origin for bar in bars})
    for bar in bars:
        width = min(0.8 * (WIDTH - LEFT - RIGHT) / slots / len(origins), WIDEST_BAR)
        x = _centre(bar.slot, slots) + (origins.index(bar.origin) - len(origins) / 2) * width
        top, bottom = sorted((_y(bar.low, ticks), _y(bar.high, ticks)))
        yield (
            f'<rect class="{bar.origin.value}" x="{x:.1f}" y="{top:.1f}" width="{width:.2f}" '
            f'height="{max(bottom - top, 0.5):.1f}"><title>{escape(bar.hint)}</title></rect>'
        )
