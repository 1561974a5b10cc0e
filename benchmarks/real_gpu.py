"""Run the daemon in observe mode beside PyTorch work on GPU 0, and check its classes, energy and work model.

Changes no setting. Exits 1 if a target is missed.
"""

import argparse
import itertools
import math
import sys
import time

from benchmarks.node.rig import first_gpu, scratch_folder, verdict
from dvfsd.cli.common import format_table
from dvfsd.gpu.records import Counter
from testbed.daemon import running_daemon

CLASSES = {"idle": "idle", "compute": "compute", "memory": "memory", "pcie": "communication"}
# Each kind of work follows each other kind once.
TOUR = "idle compute memory pcie idle memory compute pcie memory idle pcie compute idle"
NAMED_WITHIN_S = 3.0
ENERGY_TOLERANCE = 0.01
SCRAPE_S = 0.05
JOBS, SCATTER_READINGS = ("training", "serving"), 4


def served_class(daemon):
    samples = daemon.metrics("dvfsd_gpu_workload_class", gpu="0")
    return next((sample.labels["class"] for sample in samples if sample.value), "none")


def watch(daemon, expected, duration_s):
    """The time from which /metrics names the class without a break, and each class that it named."""
    start_s, named_s, seen = time.monotonic(), math.inf, []
    while time.monotonic() - start_s < duration_s:
        seen.append(served_class(daemon))
        named_s = min(named_s, time.monotonic() - start_s) if seen[-1] == expected else math.inf
        time.sleep(SCRAPE_S)
    return named_s, " > ".join(name for name, _ in itertools.groupby(seen))


def energies_j(daemon, gpu):
    return daemon.metric("dvfsd_gpu_energy_joules_total", gpu="0"), gpu.read({Counter.ENERGY}).energy_j


def describe_job(daemon, switch, name, duration_s):
    """The model is fitted to the last 30 s of work, so only the job's second half counts."""

    def totals():
        names = ("energy", "predicted_likely_saving")
        return [daemon.metric(f"dvfsd_gpu_{each}_joules_total", gpu="0") for each in names]

    switch(name)
    time.sleep(duration_s / 2)
    before, scatters = totals(), []
    for _ in range(SCATTER_READINGS):
        time.sleep(duration_s / 2 / SCATTER_READINGS)
        scatters.append(daemon.metric("dvfsd_gpu_work_model_scatter_ratio", gpu="0"))
    energy_j, saved_j = (end - start for start, end in zip(before, totals(), strict=True))
    scatter = f"{min(scatters):.1%} to {max(scatters):.1%}"
    return name, f"{energy_j / (duration_s / 2):.0f} W", scatter, f"{saved_j / energy_j:.1%}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_gpu", description=__doc__)
    # Not a whole number, so that the changes fall at different points in the daemon's 1 s window.
    parser.add_argument("--phase-s", type=float, default=5.3, help="length of each of the 12 phases")
    parser.add_argument("--job-s", type=float, default=80, help="length of the training and the serving job")
    parser.add_argument("--dry-run", action="store_true", help="use the stand-in NVML and no PyTorch")
    options = parser.parse_args()

    with (
        first_gpu(dry_run=options.dry_run) as (gpu, load),
        scratch_folder() as folder,
        running_daemon(folder, "mode: observe\n") as daemon,
        load() as switch,
    ):
        switch("idle")
        time.sleep(NAMED_WITHIN_S)
        before = energies_j(daemon, gpu)
        rows = []
        for last, work in itertools.pairwise(TOUR.split()):
            switch(work)
            rows.append((last, work, *watch(daemon, CLASSES[work], options.phase_s)))
        served_j, counted_j = (
            end - start for start, end in zip(before, energies_j(daemon, gpu), strict=True)
        )
        jobs = [describe_job(daemon, switch, name, options.job_s) for name in JOBS]
        exit_status = daemon.stop()
        print(f"The daemon's log, to exit status {exit_status}:\n{daemon.log()}")

    header = ("after", "work", "named in", "classes served")
    print(format_table(header, [(last, work, f"{s:.2f} s", seen) for last, work, s, seen in rows]))
    print(format_table(("job", "power", "scatter of one busy second", "predicted saving"), jobs))
    slowest_s, error = max(row[2] for row in rows), served_j / counted_j - 1
    timing = f"each class within {NAMED_WITHIN_S:g} s: at worst {slowest_s:.2f} s"
    energy = f"energy within {ENERGY_TOLERANCE:.0%}: {served_j:.0f} J of {counted_j:.0f} J, {error:+.2%}"
    verdicts = [verdict(timing, slowest_s <= NAMED_WITHIN_S), verdict(energy, abs(error) <= ENERGY_TOLERANCE)]
    sys.exit(not all(verdicts) or exit_status)


if __name__ == "__main__":
    main()
