"""The estimator on somebody else's real slowdowns: Zhong Zheng's H100 runs under power limits.

The data (zzheng33/EcoSched at 8b6dfae) state no licence, so they are read from a folder and are not shipped.
"""

import csv
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from msgspec import Struct, convert

from benchmarks.savings.tables import Table
from dvfsd.calibrate.comparison import Comparison, accuracy, compare_cap
from dvfsd.config.records import WorkClass
from dvfsd.gpu.records import FULL_SPEED, Card, Gpm
from dvfsd.policy.records import Terms
from dvfsd.sampler.records import Observation
from dvfsd.sampler.windows import Reading
from dvfsd.sampler.work import work_done
from dvfsd.sim.specs import H100
from testbed.figures import Row, percent, points
from testbed.scenarios.slowed import terms_for

MIN_BUSY_SAMPLES = 15  # Samples are short readings and not integrals, so fewer say little of a run.
MIN_ACTIVITY = 0.01  # A sample whose counters add up to less is of the job's setup, or is missing.
MIN_CLOCK_DROP = 0.01  # A limit that lowered the mean clock by less was no cap, and would flatter the score.
# The daemon never goes far past its budget, so the milder slowdowns are scored apart too.
MILD_SLOWDOWN = 0.15

SOURCE = (
    "Measured by Zhong Zheng (zzheng33/EcoSched) on H100 SXM cards under power limits, and scored with no "
    "target. Each job's least limited run gives the references. Each run whose limit lowered the mean "
    f"reported clock by {MIN_CLOCK_DROP:.0%} or more stands for a cap at that clock. Both need "
    f"{MIN_BUSY_SAMPLES} busy samples. The samples are short readings of DRAM, FP32 and FP64 activity, "
    "0.8 s apart. Each is assumed to hold since the one before, with the GPU wholly busy and no Tensor Core "
    "or link activity. Samples with no activity, and each run's first and last active ones, are left out. "
    "On several GPUs the one with the lowest clock is scored, and its waits count as busy time. The truth is "
    "the job's throughput, or its wall time less the least limited run's setup. There is no estimate where "
    "the estimator took the work to have changed and dropped its references."
)

Key = tuple[str, int, int, int]  # The job, its GPUs, their limit, and the repeat.
Record = TypeVar("Record")


class _Run(Struct, frozen=True):
    workload: str  # The job, a slash, and its number of GPUs.
    gpus: int
    limit_w: int
    repeat: int
    time_s: float
    truth: str
    setup_s: float
    busy_samples: int

    @property
    def key(self) -> Key:
        return self.workload.partition("/")[0], self.gpus, self.limit_w, self.repeat


class _Sample(Struct, frozen=True):
    workload: str
    gpus: int
    limit_w: int
    repeat: int
    gpu: int
    t_s: float
    sm_mhz: int
    power_w: float
    dram_active: float
    fp32_active: float
    fp64_active: float

    @property
    def is_active(self) -> bool:
        activity = self.dram_active + self.fp32_active + self.fp64_active
        return activity >= MIN_ACTIVITY and self.sm_mhz > 0 and self.power_w > 0


def zheng(folder: Path) -> Table:
    found, rows = list(_comparisons(folder)), []
    for label, several in (("One", False), ("Several", True)):
        group = [each for gpus, each in found if (gpus > 1) == several]
        mild = [each for each in group if each.measured_ratio <= MILD_SLOWDOWN]
        rows += [_row(label, "All", group), _row(label, f"Up to {MILD_SLOWDOWN:.0%}", mild)]
    return Table("The estimator on Zheng's H100 series", SOURCE, rows)


def _row(gpus: str, which: str, found: Sequence[Comparison]) -> Row:
    score = accuracy(found)
    compared = score.compared if score else 0
    row = {
        "GPUs": gpus,
        "True slowdowns": which,
        "Comparisons": str(compared),
        "No estimate": str(len(found) - compared),
    }
    if not score:
        return row
    return row | {
        "Mean true slowdown": percent(fmean(each.measured_ratio for each in found if not each.remark)),
        "Mean error": points(score.mean_error_ratio),
        "Worst error": points(score.worst_error_ratio),
        "Upper estimate covers the truth": percent(score.coverage),
    }


def _comparisons(folder: Path) -> Iterator[tuple[int, Comparison]]:
    """Each with its job's number of GPUs."""
    terms = terms_for(H100)
    series: dict[Key, dict[int, list[_Sample]]] = defaultdict(lambda: defaultdict(list))
    for each in _read(folder / "h100-zheng-series.csv", _Sample):
        series[each.workload, each.gpus, each.limit_w, each.repeat][each.gpu].append(each)
    jobs = defaultdict(list)
    for run in _read(folder / "h100-zheng-powercap.csv", _Run):
        if run.key in series:  # Repeats, and some whole jobs, have a speed but no counters.
            jobs[run.workload].append(run)
    for runs in jobs.values():
        reference = max(runs, key=lambda run: run.limit_w)
        for run in runs:
            enough = min(run.busy_samples, reference.busy_samples) >= MIN_BUSY_SAMPLES
            limited = enough and run.limit_w < reference.limit_w
            if limited and (found := _compare(terms, reference, run, series[reference.key], series[run.key])):
                yield run.gpus, found


def _compare(
    terms: Terms,
    reference: _Run,
    run: _Run,
    before: dict[int, list[_Sample]],
    after: dict[int, list[_Sample]],
) -> Comparison | None:
    """None if the limit did not bind."""
    working = {gpu: seen for gpu, samples in after.items() if (seen := _observations(terms.card, samples))}
    gpu = min(working, key=lambda gpu: _mean_mhz(working[gpu]))  # The slowest sets the pace.
    uncapped, capped = _observations(terms.card, before[gpu]), working[gpu]
    if _mean_mhz(capped) > (1 - MIN_CLOCK_DROP) * _mean_mhz(uncapped):
        return None
    setup_s = reference.setup_s if run.truth == "wall" else 0.0
    measured = (run.time_s - setup_s) / (reference.time_s - setup_s) - 1
    name = f"{run.workload} at {run.limit_w} W"
    return compare_cap(terms, name, round(_mean_mhz(capped)), measured, uncapped, capped)


def _observations(card: Card, samples: Sequence[_Sample]) -> list[Observation]:
    """A window for each active sample. The first and the last may have caught the job starting or ending."""
    spans = [(before.t_s, each) for before, each in pairwise(samples) if each.is_active]
    return [_observation(card, start_s, each) for start_s, each in spans[1:-1]]


def _observation(card: Card, start_s: float, sample: _Sample) -> Observation:
    reading = Reading(
        at_s=sample.t_s,
        util_gpu_pct=100.0,
        util_mem_pct=None,
        sm_mhz=sample.sm_mhz,
        power_w=sample.power_w,
        throttles=None,
        clock_share=sample.sm_mhz / card.max_sm_mhz,
        power_share=None,
        capped=False,
        settled=True,
    )
    gpm = Gpm(
        graphics_pct=100.0,
        dram_pct=100 * sample.dram_active,
        fp32_pct=100 * sample.fp32_active,
        fp64_pct=100 * sample.fp64_active,
    )
    work = work_done(sample.t_s - start_s, [reading], gpm, 0.0, None, WorkClass.UNKNOWN)
    return Observation(
        card.uuid, start_s, sample.t_s, FULL_SPEED, WorkClass.UNKNOWN, work=work, sm_mhz=sample.sm_mhz
    )


def _mean_mhz(run: Sequence[Observation]) -> float:
    return fmean(seen.sm_mhz for seen in run)


def _read(path: Path, record: type[Record]) -> list[Record]:
    with path.open(encoding="utf-8") as file:
        return convert(list(csv.DictReader(file)), list[record], strict=False)
