"""How the daemon's cost grows with GPUs (on the stand-in NVML) and with time (in a simulated month).

Needs a C compiler and no GPU. Exits 1 if a target is missed.
"""

import argparse
import itertools
import os
import sys
import time

from benchmarks.node import month
from benchmarks.node.rig import count_series, cpu_s, rss_mib, scratch_folder, standin_node, verdict
from dvfsd.cli.common import format_table
from dvfsd.exporter.metrics import render
from testbed.daemon import running_daemon

GPU_COUNTS = (8, 16, 32, 64)
WARM_UP_S = 5.0
FLAT = 1.25  # Room for the noise of a CPU clock that ticks every 10 ms.
# Every table that is bounded has filled by this day, so whatever grows later is a leak.
FULL_BY_DAY = 10
MAX_GROWTH_MIB = 1.0  # 16 bytes for each of the jobs that follow.


def cost_of(count, duration_s):
    """CPU share, MiB and series of a daemon that tunes one job on all its GPUs, and is scraped once."""
    with standin_node() as node, scratch_folder() as folder:
        for work in itertools.islice(itertools.cycle(("compute", "memory")), count):
            node.add("h100", work)
        with running_daemon(folder, "mode: control\n") as daemon:
            time.sleep(WARM_UP_S)
            start_s, used_s = time.monotonic(), cpu_s(daemon.process.pid)
            time.sleep(duration_s)
            text = daemon.scrape()
            share = (cpu_s(daemon.process.pid) - used_s) / (time.monotonic() - start_s)
            assert all(gpu.up for gpu in daemon.status().gpus) and node.writes(), daemon.log()
            return share, rss_mib(daemon.process.pid), count_series(text)


def gpus(options):
    costs = {count: cost_of(count, options.duration_s) for count in GPU_COUNTS}
    rows = [
        (count, f"{share:.2%}", f"{share / count:.3%}", f"{mib:.1f}", series)
        for count, (share, mib, series) in costs.items()
    ]
    print(format_table(("GPUs", "CPU", "CPU per GPU", "RSS MiB", "series"), rows))
    per_gpu = [share / count for count, (share, _, _) in costs.items()]
    ratio = max(per_gpu[1:]) / per_gpu[0]
    return [verdict(f"CPU per GPU is flat: at worst {ratio:.2f} of that with {GPU_COUNTS[0]}", ratio <= FLAT)]


def days(options):
    sizes_mib, most_series, rows = [], [], []
    with scratch_folder() as folder:
        node = month.Month(options.jobs, folder)
        for day in range(1, month.DAYS + 1):
            most_series.append(max(count_series(render(snapshot).decode()) for snapshot in node.live_day()))
            sizes_mib.append(rss_mib(os.getpid()))
            if day == 1 or day % 5 == 0:
                rows.append((day, node.jobs, f"{sizes_mib[-1]:.1f}", most_series[-1]))
    print(f"{node.polls} polls of a GPU, {node.capped_polls} of them under a cap")
    print(format_table(("day", "jobs so far", "RSS MiB", "most series"), rows))
    growth_mib = max(sizes_mib[FULL_BY_DAY:]) - sizes_mib[FULL_BY_DAY - 1]
    early, late = max(most_series[:FULL_BY_DAY]), max(most_series[FULL_BY_DAY:])
    return [
        verdict(
            f"memory is bounded: {growth_mib:+.2f} MiB after day {FULL_BY_DAY}", growth_mib <= MAX_GROWTH_MIB
        ),
        verdict(f"series are bounded: {early} by day {FULL_BY_DAY}, {late} after it", late <= early),
    ]


def main():
    parts = {"gpus": gpus, "month": days}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--duration-s", type=float, default=30, help="time measured for each count of GPUs")
    parser.add_argument("--jobs", type=int, default=100_000, help="jobs in the month")
    options = parser.parse_args()
    verdicts = [met for part in options.parts for met in parts[part](options)]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
