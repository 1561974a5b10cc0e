"""Record whole jobs on a real GPU, for the simulator to play. It needs PyTorch and GPM, and sets nothing."""

import argparse
import csv
import os
import subprocess
import time
from pathlib import Path

from benchmarks.node.rig import child, first_gpu
from benchmarks.real_slowdowns import COUNTERS
from dvfsd.gpu.records import Counter
from dvfsd.sim.recorded import ROW_S, Row

JOBS = (
    "sample_images",
    "train_recommender",
    "train_and_evaluate",
    "move_particles",
    "search_vectors",
    "train_recurrent",
    "train_on_mixed_lengths",
    "generate_and_judge",
    "transform_and_factor",
    "filter_and_embed",
    "train_with_accumulation",
    "answer_now_and_then",
    "transcribe_uploads",
    "tune_behind_a_loader",
    "denoise_behind_a_decoder",
    "scan_columns",
    "relax_small_grids",
    "diffuse_then_fit",
)
WITH_ENERGY = {*COUNTERS, Counter.ENERGY}  # Instantaneous power is too brief a sample of work in bursts.
GPM_COLUMNS = Row.__struct_fields__[Row.__struct_fields__.index("graphics_pct") :]


def rows_of(gpu, seconds):
    """A row has the utilizations and the clock at its start, and GPM and the power over its length."""
    start_s, before, gpm = time.monotonic(), gpu.read(WITH_ENERGY), None
    for tick in range(1, round(seconds / ROW_S) + 1):
        time.sleep(max(start_s + tick * ROW_S - time.monotonic(), 0))
        after = gpu.read(WITH_ENERGY)
        # About one reading in a thousand comes back empty, and the one before it then stands.
        gpm = after.gpm if after.gpm and after.gpm.graphics_pct is not None else gpm
        if gpm:
            yield [
                before.util_gpu_pct,
                before.util_mem_pct,
                round(before.power_instant_w),
                before.sm_mhz,
                before.event_reasons,
                max(round((after.energy_j - before.energy_j) / ROW_S), 1),
                *(round(getattr(gpm, name) or 0.0, 1) for name in GPM_COLUMNS),
            ]
        before = after


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.record_jobs", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the recordings are written")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--seconds", type=float, default=50, help="the length of each")
    options = parser.parse_args()
    with first_gpu(dry_run=False) as (gpu, _):
        env = {**os.environ, "CUDA_VISIBLE_DEVICES": gpu.card.uuid}
        for name in options.jobs:
            with child("-m", "benchmarks.node.torch_held_out", name, stdout=subprocess.PIPE, env=env) as job:
                if not job.stdout.readline():
                    print(f"{name} failed; see above.")
                    continue
                with (options.folder / f"{name}.csv").open("w", encoding="ascii", newline="") as file:
                    rows = [Row.__struct_fields__, *rows_of(gpu, options.seconds)]
                    csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
