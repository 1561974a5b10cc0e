"""Writing a fit as a profile. The text is put together by hand, since PyYAML cannot write comments.

A profile is a YAML file for one model of card. For each class of work, such as compute or memory, it has a
curve of power and time against the clock, the fixed policy's clock, and the lowest clock worth setting.
"""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import msgspec
import yaml

from dvfsd.base.text import printable
from dvfsd.calibrate.fit.curves import ClassFit, Curve, saving
from dvfsd.config.curves import point_at
from dvfsd.config.profiles import FORMAT
from dvfsd.config.records import CurvePoint, WorkClass
from dvfsd.config.schema import Match

LINE_CHARS = 110
DECIMALS = 3


class Origin(msgspec.Struct, frozen=True):
    """Where one class's numbers came from."""

    basis: Literal["Measured", "Assumed", "Simulated"]
    detail: str


def format_profile(
    paragraphs: Sequence[str],
    match: Sequence[Match],
    classes: Mapping[WorkClass, ClassFit],
    origins: Mapping[WorkClass, Origin],
    top_clocks_mhz: Sequence[int] = (),
    points_of: Callable[[ClassFit], Curve] = lambda fit: fit.curve,
) -> str:
    fits = [(each.value, classes[each], origins[each]) for each in WorkClass if each in classes]
    lines = ["\n#\n".join(map(_comment, paragraphs)), f"format: {FORMAT}", "match:", *map(_match_line, match)]
    if top_clocks_mhz:
        lines.append(f"top_clocks_mhz: {list(top_clocks_mhz)}")
    if assumed := [name for name, _, origin in fits if origin.basis == "Assumed"]:
        lines.append(f"assumed: [{', '.join(assumed)}]")
    lines += ["", "# For the fixed policy.", "fixed_clocks_mhz:"]
    lines += [
        _clock_line(name, fit.curve, fit.fixed_mhz, origin) for name, fit, origin in fits if fit.fixed_mhz
    ]
    lines += ["", "# The adaptive policy's floors.", "min_clocks_mhz:"]
    lines += [_clock_line(name, fit.curve, fit.min_mhz, origin) for name, fit, origin in fits]
    lines += ["", "# Power, and time for the same work, relative to the highest clock.", "curves:"]
    for name, fit, origin in fits:
        lines += [_comment(f"{origin.basis}: {origin.detail}", "  "), f"  {name}:"]
        lines += [
            f"    {point.sm_mhz}: {{power: {point.relative_power:.{DECIMALS}f}, "
            f"time: {point.relative_time:.{DECIMALS}f}}}"
            for point in points_of(fit)
        ]
    return "\n".join(lines) + "\n"


def as_written(fit: ClassFit) -> ClassFit:
    """The fit as a profile keeps it, so that what is said of it is what the daemon will read."""
    curve = tuple(
        CurvePoint(point.sm_mhz, round(point.relative_power, DECIMALS), round(point.relative_time, DECIMALS))
        for point in fit.curve
    )
    return msgspec.structs.replace(fit, curve=curve)


def mean_of(fit: ClassFit) -> str:
    """The end of a comment on how many workloads a class's curve comes from."""
    return "one workload." if fit.workloads == 1 else f"the mean of {fit.workloads} workloads."


def _comment(text: str, indent: str = "") -> str:
    prefix = f"{indent}# "
    return textwrap.fill(
        printable(text), LINE_CHARS, initial_indent=prefix, subsequent_indent=prefix, break_on_hyphens=False
    )


def _match_line(match: Match) -> str:
    keys = {key: value for key, value in msgspec.structs.asdict(match).items() if value is not None}
    return "  - " + yaml.safe_dump(keys, default_flow_style=True, sort_keys=False, width=math.inf).strip()


def _clock_line(name: str, curve: Curve, sm_mhz: int, origin: Origin) -> str:
    point = point_at(curve, sm_mhz)
    energy = f"{abs(saving(point)):.0%} {'more' if saving(point) < 0 else 'less'} energy"
    effect = f"{energy} in {point.relative_time - 1:.0%} more time"
    return f"  {name}: {sm_mhz}  # {origin.basis}: {effect}."
