"""Measured sweeps as work for a simulated card. Nothing here uses the simulator's own model of work."""

import math
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.base.errors import InputError
from dvfsd.calibrate.sweep.rows import SweepRow, read_sweep
from dvfsd.gpu.records import Counter
from dvfsd.sim.specs import V100, CardSpec, PowerModel, clock_ladder
from dvfsd.sim.work import Activity

# The programs that the targets are set for: the applications of two sweeps of one card model.
HEADLINE = "V100"
HEADLINE_SOURCES = ("hkbu-dcgm", "hkbu-nvprof")
MICROBENCHMARK_PREFIX = "micro/"
# Each program draws its counters' ripple from this range: on an H100, from a lone kernel to a training run.
RIPPLE = (0.0003, 0.02)
# No sweep has an idle card. These shares of the power limit are a PCIe V100's.
EMPTY_SHARE, IDLE_SHARE = 0.1, 0.15
AT_LIMIT = 0.95  # Of its power limit. A card that the limit holds back draws at least this,
NO_CHANGE = 0.025  # and its power and run time stay within this, whichever clock is asked of it.

# By a word in the card's name: its architecture, default power limit and step between clocks.
FAMILIES = {
    "P100": ("pascal", 250, 12.5),
    "1080": ("pascal", 250, 12.5),
    "V100": ("volta", 250, 7.5),
    "2070": ("turing", 215, 15),
    "8000": ("turing", 260, 15),
    "A100 PCIe": ("ampere", 250, 15),
    "A100": ("ampere", 400, 15),
    "A40": ("ampere", 300, 15),
    "H100": ("hopper", 700, 15),
    "H200": ("hopper", 600, 15),
}
OTHER_FAMILY = ("unknown", 0, 15)


@dataclass(frozen=True, eq=False)
class Program:
    """One program's sweep. Between two measured clocks, each rate is a straight line."""

    name: str
    spec: CardSpec  # It offers only the clocks that were swept, so that nothing is extrapolated.
    rows: tuple[SweepRow, ...]  # By ascending clock.
    ripple: float

    def at(self, spec: CardSpec, sm_mhz: int) -> Activity:
        above = max(bisect_left(self.rows, sm_mhz, key=lambda row: row.sm_mhz), 1)
        low, high = self.rows[above - 1], self.rows[above]
        part = (sm_mhz - low.sm_mhz) / (high.sm_mhz - low.sm_mhz)
        speed, power_w, sm, dram, arithmetic, tensor = (
            a + (b - a) * part for a, b in zip(_rates(low), _rates(high), strict=True)
        )
        return Activity(
            speed=speed * self.rows[-1].time_s,
            power_w=power_w,
            busy=1.0,
            graphics=1.0,
            sm=sm,
            dram=dram,
            fp32=arithmetic / sm_mhz,
            tensor=tensor / sm_mhz,
            ripple=self.ripple,
        )

    @property
    def has_counters(self) -> bool:
        return bool(self.spec.gpm_metrics)


class Suite(Struct, frozen=True):
    name: str
    programs: tuple[Program, ...]


def with_gpm(spec: CardSpec, gpm: bool) -> CardSpec:
    return replace(spec, counters=spec.counters | {Counter.GPM} if gpm else spec.counters - {Counter.GPM})


def load_suites(folder: Path) -> list[Suite]:
    """Every sweep in the folder, by card and source, with the headline suite first."""
    sweeps: dict[tuple[str, str, str], list[SweepRow]] = defaultdict(list)
    for path in sorted(folder.glob("*.csv")):
        try:
            rows = read_sweep(path)
        except InputError as error:
            print(f"Left out: {error}", file=sys.stderr)
            continue
        for row in rows:
            sweeps[row.source, row.card, row.workload].append(row)
    suites: dict[str, list[Program]] = defaultdict(list)
    for (source, card, workload), rows in sweeps.items():
        if len(curve := _held(_one_memory_clock(rows))) > 1:
            name = f"{source}/{workload.removeprefix('app/').removesuffix(':input000')}"
            ripple = math.exp(Random(name).uniform(*map(math.log, RIPPLE)))
            suites[_suite_name(source, card, workload)].append(Program(name, _spec(curve), curve, ripple))
    if not suites:
        raise InputError(
            f"{folder} holds no sweeps. Name a folder of CSV files in the format of `calibrate`."
        )
    return [
        Suite(name, tuple(suites[name])) for name in sorted(suites, key=lambda name: (name != HEADLINE, name))
    ]


def _suite_name(source: str, card: str, workload: str) -> str:
    if workload.startswith(MICROBENCHMARK_PREFIX):
        return f"{card} microbenchmarks ({source})"
    return HEADLINE if card == HEADLINE and source in HEADLINE_SOURCES else f"{card} ({source})"


def _one_memory_clock(rows: Iterable[SweepRow]) -> tuple[SweepRow, ...]:
    by_memory: dict[float, dict[int, SweepRow]] = defaultdict(dict)
    for row in rows:
        by_memory[row.mem_mhz or 0][row.sm_mhz] = row
    return tuple(row for _, row in sorted(by_memory[max(by_memory)].items()))


def _held(rows: tuple[SweepRow, ...]) -> tuple[SweepRow, ...]:
    """The sweep up to the clock that the card held at its power limit.

    Sweeps list the clock that was asked for, where a real card shows the one that it holds. That is taken
    to be where the line through the highest rows below the limit would reach it.
    """
    top = rows[-1]
    free = list(
        takewhile(lambda r: max(top.power_w / r.power_w, r.time_s / top.time_s) > 1 + NO_CHANGE, rows)
    )
    if not 0 < AT_LIMIT * _family(top)[1] <= top.power_w or not 2 <= len(free) < len(rows) - 1:
        return rows
    low, high = free[-2:]
    mhz_per_w = (high.sm_mhz - low.sm_mhz) / max(high.power_w - low.power_w, 1e-9)
    held_mhz = min(high.sm_mhz + max(top.power_w - high.power_w, 0) * mhz_per_w, top.sm_mhz)
    return (*free, replace(top, sm_mhz=max(round(held_mhz), high.sm_mhz + 1)))


def _family(row: SweepRow) -> tuple[str, float, float]:
    return next((FAMILIES[word] for word in FAMILIES if word in row.card), OTHER_FAMILY)


def _rates(row: SweepRow) -> tuple[float, ...]:
    return (
        1 / row.time_s,
        row.power_w,
        row.sm_util or 0.0,
        row.dram_util or 0.0,
        (row.fp_util or 0.0) * row.sm_mhz,
        (row.tensor_util or 0.0) * row.sm_mhz,
    )


def _spec(rows: Sequence[SweepRow]) -> CardSpec:
    top = rows[-1]
    architecture, limit_w, step_mhz = _family(top)
    # Any throttling is in the curve already, so the simulated card must add none.
    limit_w = max(limit_w, *(math.ceil(row.power_w) for row in rows))
    columns = {
        "sm_pct": "sm_util",
        "dram_pct": "dram_util",
        "fp32_pct": "fp_util",
        "tensor_pct": "tensor_util",
    }
    metrics = {
        metric for metric, column in columns.items() if all(getattr(r, column) is not None for r in rows)
    }
    return replace(
        V100,
        name=f"NVIDIA {top.card}",
        architecture=architecture,
        clocks_mhz=clock_ladder(rows[0].sm_mhz, top.sm_mhz, step_mhz),
        boost_mhz=top.sm_mhz,
        power=PowerModel(0.65 * top.sm_mhz, 0.75, EMPTY_SHARE * limit_w, IDLE_SHARE * limit_w, limit_w, 0),
        limit_w=limit_w,
        gpm_metrics=frozenset(metrics | {"graphics_pct"} if metrics else ()),
        memory_gain=V100.memory_gain if "dram_pct" in metrics else None,
    )
