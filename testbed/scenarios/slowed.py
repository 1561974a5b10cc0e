"""Jobs that really ran slower on a real card, scored against their own count of steps.

Each ran the same kernels on operands of zeros and of random numbers. Random operands draw more power, so the
card's own limit lowered its clock while the work stayed the same.
`benchmarks.real_slowdowns` records such files.
"""

import csv
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cache
from itertools import cycle, groupby, islice, pairwise
from pathlib import Path
from random import Random
from statistics import fmean, linear_regression

from msgspec import Struct, convert

from dvfsd.calibrate.comparison import Comparison, accuracy, compare_cap
from dvfsd.config.matching import for_card
from dvfsd.config.schema import Config
from dvfsd.gpu.records import FULL_SPEED, Card, Counter, Gpm, Lever, Sample
from dvfsd.policy.records import Terms
from dvfsd.sampler.records import Observation
from dvfsd.sampler.sampler import POLL_S, Sampler
from dvfsd.sim.jobs import Step
from dvfsd.sim.recorded import ROW_S
from dvfsd.sim.specs import H100, CardSpec
from dvfsd.sim.work import Activity, Glimpse, Recorded
from dvfsd.sim.world import World
from testbed.figures import POINT, TARGET_BUDGET, Row, at_least, at_most, counters, percent, points
from testbed.harness import control, held, shipped_profiles, tuned
from testbed.scenarios.steady import Score
from testbed.sweeps import with_gpm

H100_FILE = Path(__file__).parents[1] / "data" / "h100-power-limited.csv"
SETTLING_S = 1.5  # Of each part, in which the clock and the counters still show the part before.
PLAYED_S = 360.0
# With GPM and without.
MEAN_ERROR = {True: 0.7 * POINT, False: 1.3 * POINT}
COVERAGE = 0.85
GPM_COLUMNS = (
    "graphics_pct",
    "sm_pct",
    "int_pct",
    "tensor_pct",
    "dram_pct",
    "fp64_pct",
    "fp32_pct",
    "fp16_pct",
)


class Reading(Struct, frozen=True):
    """A tenth of a second. `workload` is the job's name, a slash, and the percentage of random operands."""

    workload: str
    t_s: float
    work_done: float
    util_gpu_pct: float
    util_mem_pct: float
    sm_mhz: int
    power_mw: float
    power_instant_mw: float
    event_reasons: int
    gpm_graphics_pct: float
    gpm_sm_pct: float
    gpm_int_pct: float
    gpm_tensor_pct: float
    gpm_dram_pct: float
    gpm_fp64_pct: float
    gpm_fp32_pct: float
    gpm_fp16_pct: float


class Level(Struct, frozen=True):
    """Every part in which one job ran on operands of one kind."""

    name: str
    parts: tuple[tuple[Reading, ...], ...]

    @property
    def speed(self) -> float:
        """Steps a second. A line through the counts is finer than their difference."""
        slopes = [
            linear_regression([r.t_s for r in part], [r.work_done for r in part]).slope for part in self.parts
        ]
        return sum(slope * len(part) for slope, part in zip(slopes, self.parts, strict=True)) / sum(
            map(len, self.parts)
        )

    def mean(self, column: str) -> float:
        return fmean(getattr(reading, column) for part in self.parts for reading in part)


@cache
def jobs_in(path: Path = H100_FILE) -> dict[str, list[Level]]:
    """Each job's levels, the one with zeros first."""
    with path.open(encoding="ascii") as file:
        readings = convert(list(csv.DictReader(file)), list[Reading], strict=False)
    parts = defaultdict(list)
    for workload, group in groupby(readings, key=lambda reading: reading.workload):
        part = list(group)
        parts[workload].append(tuple(each for each in part if each.t_s - part[0].t_s >= SETTLING_S))
    jobs = defaultdict(list)
    for workload in sorted(parts, key=lambda name: int(name.partition("/")[2])):
        jobs[workload.partition("/")[0]].append(Level(workload, tuple(parts[workload])))
    return dict(jobs)


class _Replayed:
    """One part as the GPU that it was read from."""

    def __init__(self, card: Card, part: Sequence[Reading]) -> None:
        self.card, self._part = card, part
        self.position = self._gpm_position = 0

    def read(self, wanted: Set[Counter]) -> Sample:
        now, gpm = self._part[self.position], None
        if Counter.GPM in wanted:
            since = self._part[self._gpm_position + 1 : self.position + 1] or [now]
            gpm = Gpm(**{name: fmean(getattr(each, f"gpm_{name}") for each in since) for name in GPM_COLUMNS})
            self._gpm_position = self.position
        return Sample(
            util_gpu_pct=now.util_gpu_pct,
            util_mem_pct=now.util_mem_pct,
            sm_mhz=now.sm_mhz,
            power_w=now.power_mw / 1000,
            power_instant_w=now.power_instant_mw / 1000,
            event_reasons=now.event_reasons,
            gpm=gpm,
        )


def _observations(card: Card, level: Level, start_s: float) -> list[Observation]:
    seen = []
    for part in level.parts:
        gpu = _Replayed(card, part)
        sampler = Sampler(gpu, lambda _pid: None)
        for gpu.position in range(0, len(part), round(POLL_S / ROW_S)):
            seen.append(sampler.poll(start_s + part[gpu.position].t_s - part[0].t_s, FULL_SPEED))
        start_s = seen[-1].end_s
    return seen


def terms_for(spec: CardSpec) -> Terms:
    card = World(lambda: 0.0).add_node([spec]).cards[0].card
    return Terms(card, shipped_profiles().for_card(card, for_card(Config(), card)), Lever.LOCKED_CLOCKS)


def comparisons(gpm: bool, path: Path = H100_FILE) -> list[Comparison]:
    """The zeros are the references, and each other level stands for a cap at the clock that it reported."""
    terms, found = terms_for(with_gpm(H100, gpm)), []
    for zeros, *others in jobs_in(path).values():
        uncapped = _observations(terms.card, zeros, 0.0)
        for level in others:
            capped, mhz = _observations(terms.card, level, uncapped[-1].end_s), level.mean("sm_mhz")
            name = f"{level.name}, from {zeros.mean('sm_mhz'):.0f} MHz"
            found.append(
                compare_cap(terms, name, round(mhz), zeros.speed / level.speed - 1, uncapped, capped)
            )
    return found


def accuracy_row(found: Sequence[Comparison], gpm: bool) -> Row:
    score = accuracy(found)
    # Each must have an estimate, or leaving out the hard ones would improve the score.
    row = {
        "Counters": counters(gpm),
        "Comparisons": at_least(score.compared if score else 0, len(found), str),
    }
    if not score:
        return row
    return row | {
        "Mean true slowdown": percent(fmean(each.measured_ratio for each in found)),
        "Mean error": at_most(score.mean_error_ratio, MEAN_ERROR[gpm], points),
        "Worst error": points(score.worst_error_ratio),
        "Upper estimate covers the truth": at_least(score.coverage, COVERAGE),
    }


def comparison_row(found: Comparison) -> Row:
    return {
        "Job": found.workload,
        "Reported clock": f"{found.cap_mhz} MHz",
        "True slowdown": percent(found.measured_ratio),
        "Estimate": f"None, since {found.remark}" if found.remark else percent(found.likeliest_ratio),
        "Upper estimate": "-" if found.remark else percent(found.upper_ratio),
    }


_SCALED = ("gpm_dram_pct", "util_mem_pct", "gpm_tensor_pct", "gpm_int_pct", "gpm_fp32_pct", "gpm_fp64_pct")


@cache
def _ratios(path: Path, name: str, cap_mhz: int) -> dict[str, float]:
    """The speed and each counter under a cap, over their values with zeros.

    They lie on a line between the measured levels. Below the lowest, the job follows the clock.
    """
    zeros, *others = jobs_in(path)[name]
    table = [(zeros.mean("sm_mhz"), dict.fromkeys(("speed", *_SCALED), 1.0))]
    for level in sorted(others, key=lambda each: -each.mean("sm_mhz")):
        if level.mean("sm_mhz") < table[-1][0]:
            ratios = {
                column: level.mean(column) / zeros.mean(column) if zeros.mean(column) else 1.0
                for column in _SCALED
            }
            table.append((level.mean("sm_mhz"), {"speed": level.speed / zeros.speed, **ratios}))
    if cap_mhz >= table[0][0]:
        return table[0][1]
    for (high_mhz, high), (low_mhz, low) in pairwise(table):
        if cap_mhz >= low_mhz:
            part = (cap_mhz - low_mhz) / (high_mhz - low_mhz)
            return {column: low[column] + part * (high[column] - low[column]) for column in low}
    low_mhz, low = table[-1]
    return low | {
        column: low[column] * cap_mhz / low_mhz for column in ("speed", "gpm_dram_pct", "util_mem_pct")
    }


@dataclass(frozen=True, eq=False)
class _UnderCap(Recorded):
    """A reading with zeros as a piece of work. Its time and counters are measured, and its power modelled."""

    path: Path
    name: str
    reading: Reading

    def at(self, spec: CardSpec, sm_mhz: int) -> Activity:
        reading, ratios = self.reading, _ratios(self.path, self.name, sm_mhz)
        held_mhz = min(sm_mhz, reading.sm_mhz)
        core_w = reading.power_mw / 1000 - spec.idle_w(reading.sm_mhz)
        voltage = spec.voltage(held_mhz) / spec.voltage(reading.sm_mhz)

        def scaled(column: str) -> float:
            return getattr(reading, column) * ratios[column] / 100

        return Activity(
            speed=ratios["speed"],
            power_w=spec.idle_w(held_mhz) + core_w * voltage**4 * ratios["speed"],
            busy=reading.gpm_graphics_pct / 100,
            graphics=reading.gpm_graphics_pct / 100,
            sm=reading.gpm_sm_pct / 100,
            dram=scaled("gpm_dram_pct"),
            integer=scaled("gpm_int_pct"),
            tensor=scaled("gpm_tensor_pct"),
            fp64=scaled("gpm_fp64_pct"),
            fp32=scaled("gpm_fp32_pct"),
        )

    def glimpse(self, spec: CardSpec, sm_mhz: int, activity: Activity) -> Glimpse:
        reading = self.reading
        memory_pct = reading.util_mem_pct * _ratios(self.path, self.name, sm_mhz)["util_mem_pct"]
        return Glimpse(
            sm_mhz=min(sm_mhz, reading.sm_mhz),
            event_reasons=reading.event_reasons if sm_mhz >= reading.sm_mhz else 0,
            power_w=activity.power_w,
            utilization=lambda _sampled: (reading.util_gpu_pct / 100, memory_pct / 100),
        )


def played_case(name: str, gpm: bool, path: Path, seed: int) -> Score:
    """The job's readings with zeros, in a loop, under the daemon. Its modelled power gives no best saving."""
    steps = [
        Step(_UnderCap(path, name, each), ROW_S) for part in jobs_in(path)[name][0].parts for each in part
    ]
    start = Random(f"{name} {seed}").randrange(len(steps))

    def script(_now: object) -> list[Step]:
        return list(islice(cycle(steps), start, start + round(PLAYED_S / ROW_S)))

    spec = with_gpm(H100, gpm)
    uncapped, run = held([spec], script), tuned([spec], script, control(), f"{seed} {name}")
    return Score(name, run.saving(uncapped), run.slowdown(uncapped), 0.0, run)


def played_row(scores: Sequence[Score], gpm: bool) -> Row:
    over = at_most(sum(each.slowdown > TARGET_BUDGET + POINT for each in scores), 0, str)
    errors = [abs(each.outcome.cards[0].reported.slowdown - each.slowdown) for each in scores]
    return {
        "Counters": counters(gpm),
        "Runs": str(len(scores)),
        "Over budget by 1 point": over if gpm else over.text,
        "Mean slowdown": percent(fmean(each.slowdown for each in scores)),
        "Worst slowdown": percent(max(each.slowdown for each in scores)),
        "Error of the reported slowdown: mean, worst": f"{points(fmean(errors))}, {points(max(errors))}",
    }
