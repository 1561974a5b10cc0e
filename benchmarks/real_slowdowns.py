"""Score the estimator against a stopwatch on a real GPU. It needs PyTorch, no root, and changes no setting.

Each job runs the same kernels on operands of zeros and of random numbers. Random operands draw more power, so
the card's own limit lowers its clock while the work stays the same. GPU 0 must be empty, and have GPM.
Exits 1 if a target is missed.
"""

import argparse
import csv
import os
import sys
import threading
import time
from pathlib import Path

from msgspec.structs import asdict

from benchmarks.node.rig import first_gpu
from benchmarks.savings.tables import Table
from dvfsd.gpu.records import Counter
from dvfsd.sim.recorded import ROW_S
from testbed.figures import counters, misses
from testbed.scenarios.slowed import GPM_COLUMNS, Reading, accuracy_row, comparison_row, comparisons

RANDOM_PCT = (0, 100, 0, 30, 60, 0)  # Of the operands, in each part of a job.
COUNTERS = {Counter.UTILIZATION, Counter.CLOCKS, Counter.POWER, Counter.EVENT_REASONS, Counter.GPM}


def record_part(gpu, workload, step, seconds):
    """Read the counters from a thread while the steps run. Counts are interpolated between steps."""
    import torch

    start_s, ends_s, samples = time.monotonic(), [0.0], []

    def read():
        for tick in range(1, round(seconds / ROW_S)):
            time.sleep(max(start_s + tick * ROW_S - time.monotonic(), 0))
            samples.append((time.monotonic() - start_s, gpu.read(COUNTERS)))

    reader = threading.Thread(target=read)
    reader.start()
    while reader.is_alive():
        step()
        torch.cuda.synchronize()
        ends_s.append(time.monotonic() - start_s)
    gpm = None
    for t_s, sample in samples:
        # About one reading in a thousand comes back empty, and the one before it then stands.
        gpm = sample.gpm if sample.gpm and sample.gpm.graphics_pct else gpm
        done = sum(end_s <= t_s for end_s in ends_s) - 1
        if gpm and done + 1 < len(ends_s):
            yield Reading(
                workload,
                round(t_s, 3),
                round(done + (t_s - ends_s[done]) / (ends_s[done + 1] - ends_s[done]), 3),
                sample.util_gpu_pct,
                sample.util_mem_pct,
                sample.sm_mhz,
                round(1000 * sample.power_w),
                round(1000 * sample.power_instant_w),
                sample.event_reasons,
                *(round(getattr(gpm, name) or 0.0, 2) for name in GPM_COLUMNS),
            )


def record(path, part_s):
    with first_gpu(dry_run=False) as (gpu, _), path.open("w", encoding="ascii", newline="") as file:
        if Counter.GPM not in gpu.card.counters:
            sys.exit("This benchmark needs a card with GPM, which is Hopper or later.")
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu.card.uuid
        from benchmarks.node.torch_operands import JOBS, Operands

        writer = csv.DictWriter(file, Reading.__struct_fields__, lineterminator="\n")
        writer.writeheader()
        for job in JOBS:
            step = job(operands := Operands())
            step()
            for random_pct in RANDOM_PCT:
                operands.fill(random_pct / 100)
                writer.writerows(map(asdict, record_part(gpu, f"{job.__name__}/{random_pct}", step, part_s)))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_slowdowns", description=__doc__)
    parser.add_argument("file", type=Path, help="where the readings are written")
    parser.add_argument("--part-s", type=float, default=7, help="time on each kind of operands")
    parser.add_argument("--score-only", action="store_true", help="score a file that was recorded before")
    options = parser.parse_args()
    if not options.score_only:
        record(options.file, options.part_s)
    source, rows = "Measured on a real GPU, whose own power limit slowed the jobs.", []
    for gpm in (True, False):
        found = comparisons(gpm, options.file)
        print(Table(f"Each comparison, {counters(gpm)}", source, list(map(comparison_row, found))))
        rows.append(accuracy_row(found, gpm))
    print(Table("The estimator against a stopwatch", source, rows))
    sys.exit(bool(misses(rows)))


if __name__ == "__main__":
    main()
