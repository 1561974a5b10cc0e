"""Whole jobs that were recorded on a real H100 with no cap, played on a simulated card.

The counters are the recording's. How the job answers a cap is a model: each row's busy time and power follow
a blend of two measured curves, those of an LLM's prefill and its decoding. The busier its arithmetic pipes,
the more it is like prefill. docs/how-it-works/simulator.md has the details.

GPM is NVML's set of fine counters, which show the activity of each pipe and of the DRAM. Its "graphics" is
the share of the time in which any kernel runs.
"""

import csv
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import cycle, islice
from pathlib import Path

from msgspec import Struct, convert

from dvfsd.sim.jobs import Step
from dvfsd.sim.specs import H100, CardSpec
from dvfsd.sim.work import Activity, Glimpse, Recorded

FOLDER = Path(__file__).with_name("recordings")
RECORDINGS = tuple(sorted(path.stem for path in FOLDER.glob("*.csv")))
# This job's host prepares the next batch while the GPU works. The other jobs' hosts and GPUs take turns.
OVERLAPPING = ("train_waiting_for_loader",)
# Where the host overlaps the GPU, their times combine as a norm with this power, as in `_idle_ratio`. It is a
# cautious fit to the run times of jobs whose kernels were made longer on a real H100, by giving them fewer
# SMs.
OVERLAP_POWER = 4
ROW_S = 0.1
# Utilization that lasts through this many rows with no kernel comes from a copy, and not from the counter's
# lag.
COPY_ROWS = 5
PREFILL_PIPE_PCT = 75.0  # Work that keeps an arithmetic pipe this busy answers a cap as prefill does.

Table = tuple[tuple[float, float, float], ...]  # Each entry is a clock, a time and a power, by rising clock.

# These three are rounded from the sweeps of vLLM on an H100 by nrcrews/tokens-per-watt: prefill, and decoding
# in batches of 32 and of 1. Prefill meets the power limit, so its clocks are shares of the one that it holds
# with no cap.
PREFILL = ((0.42, 2.27, 0.39), (0.75, 1.32, 0.59), (0.83, 1.19, 0.7), (0.9, 1.11, 0.79), (1.0, 1.0, 1.0))
DECODE_32 = ((825, 1.32, 0.51), (1290, 1.085, 0.66), (1500, 1.04, 0.79), (1820, 1.004, 0.92), (1980, 1, 1))
DECODE_1 = ((350, 1.73, 0.46), (1140, 1.17, 0.62), (1425, 1.05, 0.79), (1830, 1.006, 0.95), (1980, 1, 1))
# This table is invented. It is a roofline, which loses nothing down to its knee and then follows the clock.
KNEE = ((800, 2.0, 0.4), (1200, 1.333, 0.58), (1400, 1.143, 0.7), (1600, 1.0, 0.83), (1980, 1, 1))


class Answer(Struct, frozen=True):
    """How busy time and busy power follow a cap: a blend of prefill and decode, by the row's arithmetic."""

    decode: Table
    follows_clock: bool = False  # If so, all of the busy time follows the clock, whatever the counters show.
    gap: float = 0.0  # Under a cap, full Tensor Core work runs this share below the clock that is reported.


# The true response to a cap is unknown, so a recording can be played with any of these. "blend" is the
# default.
ANSWERS = {
    "blend": Answer(DECODE_32),
    "batch 1": Answer(DECODE_1),
    "knee": Answer(KNEE),
    "clock": Answer(DECODE_32, follows_clock=True),
    "slow lock": Answer(DECODE_32, gap=0.09),
}


class Row(Struct, frozen=True):
    """A tenth of a second of a recording. The utilizations and the instant power are as at its start."""

    util_gpu_pct: float
    util_mem_pct: float
    power_instant_w: float
    sm_mhz: int
    event_reasons: int
    power_w: float
    graphics_pct: float
    sm_pct: float
    int_pct: float
    tensor_pct: float
    dram_pct: float
    fp64_pct: float
    fp32_pct: float


class Gains(Struct, frozen=True):
    """The factors that turn GPM's graphics and DRAM shares into NVML's GPU and memory utilizations.

    The recorded utilizations lag, and a cap stretches the rows unevenly, so they cannot be played as they
    are. Each is made from one row of GPM instead, which is as noisy as a real reading. On a real H100 whose
    kernels were made up to three times longer with fewer SMs, each factor changed by no more than 7%.
    """

    busy: float
    memory: float


@dataclass(frozen=True, eq=False)
class RecordedWork(Recorded):
    """One row as a piece of work. Its bytes and operations are the same at any clock."""

    row: Row
    gains: Gains
    copying: float  # The busy share, if a copy engine works alone, which GPM does not show.
    answer: Answer
    overlapping: Path | None = None  # The recording's file, if its idle time shrinks as its busy time grows.
    host_time: float = 1.0  # How long the host's part takes, over what was recorded.

    def at(self, spec: CardSpec, sm_mhz: int) -> Activity:
        row, held_mhz = self.row, min(sm_mhz, self.row.sm_mhz)
        time_ratio, energy_ratio, real_mhz = _ratios(row, self.answer, held_mhz)
        busy, idle_ratio = row.graphics_pct / 100, self._idle_ratio(sm_mhz)
        # The row's idle and busy parts each take their own time and energy under the cap.
        speed = 1 / ((1 - busy) * idle_ratio + busy * time_ratio)
        recorded_idle_w = spec.idle_w(row.sm_mhz)
        idle_j = min((1 - busy) * recorded_idle_w, row.power_w)
        energy_j = idle_j * idle_ratio * spec.idle_w(held_mhz) / recorded_idle_w
        per_cycle = speed * row.sm_mhz / real_mhz / 100
        return Activity(
            speed=speed,
            power_w=(energy_j + (row.power_w - idle_j) * energy_ratio) * speed,
            busy=busy * time_ratio * speed,
            graphics=busy * time_ratio * speed,
            sm=row.sm_pct / 100 * time_ratio * speed,
            dram=row.dram_pct / 100 * speed,
            integer=row.int_pct * per_cycle,
            tensor=row.tensor_pct * per_cycle,
            fp64=row.fp64_pct * per_cycle,
            fp32=row.fp32_pct * per_cycle,
        )

    def glimpse(self, spec: CardSpec, sm_mhz: int, activity: Activity) -> Glimpse:
        """The readings that the real card gave in this row, adjusted to the cap."""
        row, held_mhz = self.row, min(sm_mhz, self.row.sm_mhz)
        # Busy time that GPM does not show is a copy engine's, and does not grow under a cap.
        busy_gain = 1 + (self.gains.busy - 1) / _ratios(row, self.answer, held_mhz)[0]
        return Glimpse(
            sm_mhz=held_mhz,
            event_reasons=row.event_reasons if held_mhz == row.sm_mhz else 0,
            power_w=row.power_instant_w * activity.power_w / row.power_w,
            utilization=lambda then: (then.busy * busy_gain + self.copying, then.dram * self.gains.memory),
        )

    def _idle_ratio(self, sm_mhz: int) -> float:
        """The idle time at this clock, over what was recorded."""
        if not self.overlapping:
            return self.host_time
        busy, stretched = _busy_shares(self.overlapping, self.answer, sm_mhz)
        # run^p = host^p + stretched^p, where the recorded run time is 1. The host nearly sets the pace of
        # such a job, so `host_time` is taken as its whole run time with no cap. That gives
        # host^p = host_time^p - busy^p.
        run = (self.host_time**OVERLAP_POWER + stretched**OVERLAP_POWER - busy**OVERLAP_POWER) ** (
            1 / OVERLAP_POWER
        )
        return float(run - stretched) / (1 - busy)


@lru_cache(maxsize=4096)
def _ratios(row: Row, answer: Answer, held_mhz: int) -> tuple[float, float, float]:
    """The busy time and the busy energy at this clock, each over the recorded one, and the real clock."""
    if held_mhz == row.sm_mhz:
        return 1.0, 1.0, held_mhz
    busy_pct = max(row.graphics_pct, 1)
    real_mhz = held_mhz * (1 - answer.gap * min(100 * row.tensor_pct / busy_pct / PREFILL_PIPE_PCT, 1.0))
    pipe_pct = max(row.int_pct, row.tensor_pct, row.fp64_pct, row.fp32_pct)
    share = min(100 * pipe_pct / busy_pct / PREFILL_PIPE_PCT, 1.0)
    prefill_time, prefill_power = _looked_up(PREFILL, real_mhz / row.sm_mhz)
    time, power = _looked_up(answer.decode, real_mhz)
    time_before, power_before = _looked_up(answer.decode, row.sm_mhz)
    time, power = time / time_before, power / power_before
    time_ratio = share * prefill_time + (1 - share) * time
    energy_ratio = share * prefill_time * prefill_power + (1 - share) * time * power
    return (row.sm_mhz / real_mhz if answer.follows_clock else time_ratio), energy_ratio, real_mhz


@cache
def _busy_shares(path: Path, answer: Answer, sm_mhz: int) -> tuple[float, float]:
    """A whole recording's busy time with no cap and at this clock, each over its recorded run time."""
    rows = _rows(path)
    stretched = sum(row.graphics_pct * _ratios(row, answer, min(sm_mhz, row.sm_mhz))[0] for row in rows)
    return sum(row.graphics_pct for row in rows) / 100 / len(rows), stretched / 100 / len(rows)


def _looked_up(table: Table, clock: float) -> tuple[float, float]:
    """The time and the power at this clock, by linear interpolation, or extrapolation beyond the table."""
    above = min(max(bisect_left(table, (clock,)), 1), len(table) - 1)
    low, high = table[above - 1], table[above]
    part = (clock - low[0]) / (high[0] - low[0])
    return low[1] + part * (high[1] - low[1]), low[2] + part * (high[2] - low[2])


@cache
def _rows(path: Path) -> Sequence[Row]:
    with path.open(encoding="ascii") as file:
        return convert(list(csv.DictReader(file)), list[Row], strict=False)


@cache
def _copying(path: Path) -> Sequence[float]:
    """Each row's busy share if it is that of a copy engine alone, and otherwise 0."""
    rows = _rows(path)
    return [
        row.util_gpu_pct / 100 if all(rows[i - back].graphics_pct < 1 for back in range(COPY_ROWS)) else 0.0
        for i, row in enumerate(rows)
    ]


@cache
def _gains(path: Path) -> Gains:
    rows = _rows(path)
    busy_pct = sum(row.util_gpu_pct for row in rows) - 100 * sum(_copying(path))
    busy = busy_pct / sum(row.graphics_pct for row in rows)
    # If the readings are clipped, their sum says too little.
    if any(row.util_mem_pct == 100 for row in rows):
        return Gains(busy, H100.memory_gain or 0.0)
    return Gains(busy, sum(row.util_mem_pct for row in rows) / sum(row.dram_pct for row in rows))


@cache
def recording(
    name: str,
    answer: str = "blend",
    host_time: float = 1.0,
    folder: Path = FOLDER,
    overlapping_names: tuple[str, ...] = OVERLAPPING,
) -> Sequence[Step]:
    """A recording as a job's steps, one for each row. `answer` is a key of `ANSWERS`."""
    path = folder / f"{name}.csv"
    overlapping = path if name in overlapping_names else None
    return [
        Step(RecordedWork(row, _gains(path), copying, ANSWERS[answer], overlapping, host_time), ROW_S)
        for row, copying in zip(_rows(path), _copying(path), strict=True)
    ]


def looped(steps: Sequence[Step], duration_s: float, start_share: float = 0.0) -> Iterator[Step]:
    """A recording over and over, from `start_share` of the way in, for `duration_s` of work with no cap."""
    start = int(start_share * len(steps))
    return islice(cycle(steps), start, start + round(duration_s / ROW_S))
