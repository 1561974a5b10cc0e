"""The geometry of the page's bar charts. templates/parts.html draws them, as inline SVG."""

import math
from collections.abc import Sequence

from msgspec import Struct

from dvfsd.report.wording import Origin

WIDTH, HEIGHT = 480, 220
LEFT, RIGHT, TOP, BOTTOM = 52, 28, 10, 24  # These margins hold the labels.
WIDEST_BAR = 36
THINNEST_BAR = 0.5  # Even a bar of zero can be seen.
MOST_TICKS = 5
MOST_LABELS = 4


class Bar(Struct, frozen=True):
    slot: int  # Its place along the horizontal axis.
    origin: Origin
    low: float
    high: float
    hint: str


class Box(Struct, frozen=True):
    """Where a bar is drawn."""

    bar: Bar
    x: float
    y: float
    width: float
    height: float


class Chart(Struct, frozen=True):
    title: str
    origins: list[Origin]
    ticks: list[tuple[float, float]]  # The value and the y of each horizontal line.
    labels: list[tuple[str, float]]  # The text and the x of each label below the bars.
    boxes: list[Box]
    width: int = WIDTH
    height: int = HEIGHT
    left: int = LEFT
    right: int = WIDTH - RIGHT


def bar_chart(title: str, labels: Sequence[str], bars: Sequence[Bar]) -> Chart:
    """Lay out a chart that has one slot for each label.

    Bars of different origins (measured, estimated or predicted) stand side by side in a slot, and never
    stack.
    """
    ticks = _ticks([0.0, *(end for bar in bars for end in (bar.low, bar.high))])
    origins = sorted({bar.origin for bar in bars})
    slots = len(labels)
    # A slot's bars fill 80% of it, which leaves a gap before the next slot.
    width = min(0.8 * (WIDTH - LEFT - RIGHT) / slots / len(origins), WIDEST_BAR)
    boxes = []
    for bar in bars:
        x = _centre(bar.slot, slots) + (origins.index(bar.origin) - len(origins) / 2) * width
        top, bottom = sorted((_y(bar.low, ticks), _y(bar.high, ticks)))
        boxes.append(Box(bar, x, top, width, max(bottom - top, THINNEST_BAR)))
    labelled_slots = range(0, slots, math.ceil(slots / MOST_LABELS))
    return Chart(
        title,
        origins,
        ticks=[(tick, _y(tick, ticks)) for tick in ticks],
        labels=[(labels[slot], _centre(slot, slots)) for slot in labelled_slots],
        boxes=boxes,
    )


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers, evenly spaced, that enclose all of the values."""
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
