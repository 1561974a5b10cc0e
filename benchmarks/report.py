"""How long `dvfsd report` takes on a year of 16 GPUs, as a whole command.

    python -m benchmarks.report [--keep DIRECTORY]

The history is synthetic, and is written through the daemon's own code. Exits 1 if a report misses the target.
"""

import argparse
import os
import random
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from dvfsd.cli.common import format_table
from dvfsd.config.records import WorkClass
from dvfsd.estimate.records import BaselineSource
from dvfsd.gpu.records import Card, Setting
from dvfsd.jobs.records import Job, JobKind
from dvfsd.ledger import formats, store
from dvfsd.ledger.entries import Entry
from dvfsd.ledger.ledger import HOUR_S
from dvfsd.ledger.records import Totals

TARGET_S = 2.0
GPUS = 16
HOURS = 365 * 24
JOBS = 100_000
RUNS = 3
FIRST_HOUR_WALL_S = 1_735_689_600  # The start of 2025.
CLASSES = (WorkClass.COMPUTE, WorkClass.MEMORY, WorkClass.COMMUNICATION, WorkClass.IDLE)
CARDS = [Card(f"GPU-{index:036}", index, "Synthetic card", simulated=True) for index in range(GPUS)]


def hours_of_entries() -> Iterator[list[Entry]]:
    """Every GPU passes through four classes in every hour, and jobs follow each other without a gap."""
    noise = random.Random(0)
    parts = HOURS * len(CLASSES)
    for hour in range(HOURS):
        entries = []
        for card in CARDS:
            for part, work_class in enumerate(CLASSES, start=hour * len(CLASSES)):
                job = Job(str(part * (JOBS // GPUS) // parts * GPUS + card.index), JobKind.SLURM)
                energy_j = 900 * noise.uniform(150, 300)
                totals = Totals(
                    900, 800, noise.uniform(0, 40), 900, energy_j, energy_j * noise.uniform(1, 1.2)
                )
                entries.append(
                    Entry(
                        FIRST_HOUR_WALL_S + hour * HOUR_S,
                        card,
                        work_class,
                        job,
                        Setting(noise.randrange(900, 1500, 15)),
                        work_class.value,
                        "A sentence about as long as those that the policy gives for its choice of clock.",
                        BaselineSource.REFERENCE,
                        150.0,
                        0.05,
                        totals,
                    )
                )
        yield entries


def write_history(path: Path) -> None:
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        formats.migrate(connection, path)
        for entries in hours_of_entries():
            store.add(connection, entries)


def seconds_taken(config: Path, arguments: list[str]) -> tuple[float, float]:
    """On the clock, and of the CPU, which says more on a busy machine."""
    start_s, start_cpu_s = time.perf_counter(), sum(os.times()[2:4])
    command = [sys.executable, "-m", "dvfsd", "report", "--config", str(config), *arguments]
    # An installed dvfsd is compiled ahead. A checkout may not be, so its first run leaves bytecode here.
    cache = {"PYTHONPYCACHEPREFIX": str(config.parent / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run(command, stdout=subprocess.DEVNULL, cwd=config.parent, env=os.environ | cache, check=True)
    return time.perf_counter() - start_s, sum(os.times()[2:4]) - start_cpu_s


def measure(directory: Path) -> bool:
    path, config = directory / "history-simulated.sqlite", directory / "config.yaml"
    config.write_text(f"state_dir: {directory}\nprice_per_kwh: 0.2\nco2_grams_per_kwh: 300\n")
    if not path.exists():
        write_history(path)
    print(f"{GPUS} GPUs, {HOURS} hours, {JOBS} jobs: {path.stat().st_size / 2**20:.0f} MiB")
    questions = ["", "--json", "--by day --csv", "--by gpu", "--by class", "--by job", "--job 50000"]
    questions += ["2025-06", "--html page.html", "--by job --json", "--by job --csv"]
    medians_s = {}
    for question in questions:
        runs = [seconds_taken(config, question.split()) for _ in range(RUNS)]
        medians_s[question] = [statistics.median(times_s) for times_s in zip(*runs, strict=True)]
    rows = [(f"dvfsd report {asked}", *(f"{s:.2f}" for s in times_s)) for asked, times_s in medians_s.items()]
    print(format_table(["Command", f"Median of {RUNS}, s", "CPU, s"], rows))
    return all(elapsed_s < TARGET_S for elapsed_s, _ in medians_s.values())


def main() -> None:
    parser = argparse.ArgumentParser(description="Time `dvfsd report` on a year of 16 GPUs.")
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the history between runs")
    kept = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        directory = (kept or Path(scratch)).absolute()
        directory.mkdir(parents=True, exist_ok=True)
        sys.exit(0 if measure(directory) else 1)


if __name__ == "__main__":
    main()
