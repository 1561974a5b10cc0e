"""How long `dvfsd merge-reports` takes on a month of 1,000 nodes, and in how much memory, as a whole command.

    python -m benchmarks.merge [--jobs N]

The nodes' files are synthetic, and are written by the code behind `dvfsd report --by job --json`. Beside the
merge runs a program that only loads the same files with Python's `json`. Exits 1 if a merge misses a target.
The time is judged by CPU: a merge uses one core, and waits only while other programs have it.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from dvfsd.cli.common import format_table
from dvfsd.report.build import MOST_SLOWED
from dvfsd.report.export import write_json
from dvfsd.report.figures import JOULES_PER_KWH, Rates, Sums, add_up
from dvfsd.report.groupings import By
from dvfsd.report.records import Jobs, Period, Report
from dvfsd.report.rows import make_row

TARGET_S = 10.0
TARGET_MB = 500
NODES = 1000
JOBS = 500  # On each node: every one of 8 GPUs takes a new job twice a day.
NODES_OF_A_WIDE_JOB = 4  # Every fifth job spans nodes.
GPU_SECONDS = 8 * 31 * 86400
MONTH = [datetime(2026, month, 1, tzinfo=timezone.utc) for month in (3, 4)]
RATES = Rates(0.2, "EUR", 300.0, 150.0, net_of_host=True)
ONLY_LOAD = "import json, sys\nfor name in sys.argv[1:]: json.load(open(name))"


class Cost(NamedTuple):
    cpu_s: float
    elapsed_s: float
    peak_mb: float


def job_usage(noise: random.Random, seconds: float) -> Sums:
    busy_s, energy_j = seconds * noise.uniform(0.5, 1), seconds * noise.uniform(200, 600)
    delay_s = busy_s * noise.uniform(0, 0.05)
    baseline_j, host_j = energy_j * noise.uniform(1, 1.2), RATES.host_watts_per_gpu * delay_s
    used_kwh, saved_kwh = energy_j / JOULES_PER_KWH, (baseline_j - energy_j - host_j) / JOULES_PER_KWH
    return Sums(
        seconds=seconds,
        busy_s=busy_s,
        delay_s=delay_s,
        capped_s=busy_s,
        energy_j=energy_j,
        baseline_j=baseline_j,
        tuned_j=energy_j,
        tuned_busy_s=busy_s,
        host_delay_j=host_j,
        allowed_delay_s=0.05 * (busy_s - delay_s),
        cost=used_kwh * RATES.price_per_kwh,
        saved_cost=saved_kwh * RATES.price_per_kwh,
        co2_g=used_kwh * RATES.co2_grams_per_kwh,
        saved_co2_g=saved_kwh * RATES.co2_grams_per_kwh,
    )


def write_node(directory: Path, node: int, job_count: int) -> Path:
    noise, name = random.Random(node), f"gpu{node:04}"
    first_node = node - node % NODES_OF_A_WIDE_JOB
    job_ids = [str(10**7 + job * NODES + (node if job % 5 else first_node)) for job in range(job_count)]
    jobs = {job_id: job_usage(noise, GPU_SECONDS / job_count) for job_id in job_ids}
    rows = [make_row(job_id, job_id, usage, RATES) for job_id, usage in jobs.items()]
    total = add_up(jobs.values())
    report = Report(
        simulated=True,
        node=name,
        period=Period(*MONTH),
        since=MONTH[0],
        until=MONTH[1],
        rates=RATES,
        total=make_row("total", "Total", total, RATES),
        tables={By.JOB: rows},
        jobs=Jobs(job_count, 0, sorted(rows, key=lambda row: -row.estimated_delay_seconds)[:MOST_SLOWED]),
        control=None,
        outcome=None,
        total_sums=total,
    )
    path = directory / f"{name}.json"
    with path.open("w") as output:
        write_json(report, output)
    return path


def cost(arguments: list[str | Path], directory: Path) -> Cost:
    start_s = time.monotonic()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, cwd=directory)
    _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[:4]} failed")
    return Cost(used.ru_utime + used.ru_stime, time.monotonic() - start_s, used.ru_maxrss * 1024 / 1e6)


def measure(directory: Path, job_count: int) -> bool:
    paths = [write_node(directory, node, job_count) for node in range(NODES)]
    print(
        f"{NODES:,} nodes, {job_count:,} jobs on each: {sum(p.stat().st_size for p in paths) / 1e6:,.0f} MB"
    )
    merges = {
        f"dvfsd merge-reports {asked}": cost(
            ["-m", "dvfsd", "merge-reports", *asked.split(), *paths], directory
        )
        for asked in ("", "--html page.html", "--by job --csv", "--by job --json")
    }
    costs = {**merges, "json.load alone": cost(["-c", ONLY_LOAD, *paths], directory)}
    rows = [(command, *(f"{figure:.1f}" for figure in figures)) for command, figures in costs.items()]
    print(format_table(["Command", "CPU, s", "Elapsed, s", "Memory, MB"], rows))
    return all(each.cpu_s < TARGET_S and each.peak_mb < TARGET_MB for each in merges.values())


def main() -> None:
    parser = argparse.ArgumentParser(description="Time `dvfsd merge-reports` on a month of 1,000 nodes.")
    parser.add_argument("--jobs", type=int, default=JOBS, help="on each node")
    job_count = parser.parse_args().jobs
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if measure(Path(scratch), job_count) else 1)


if __name__ == "__main__":
    main()
