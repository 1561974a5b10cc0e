"""How quickly the daemon copes with one bad card among eight, on the stand-in NVML.

Needs a C compiler and no GPU. Exits 1 if a target is missed.
"""

import argparse
import sys
import time

from benchmarks.node.rig import scratch_folder, standin_node, verdict
from dvfsd.cli.common import format_table
from testbed.field import FAULTS, capping, metric

TARGETS_S = {"slowest scrape": 0.1, "gpu_up falls": 5.0, "SIGTERM to exit": 5.0}
SCRAPES = 50
SCRAPE_S = 0.07  # Not a divisor of the poll, so that scrapes meet every part of a cycle.


def seconds_for(action):
    start_s = time.monotonic()
    action()
    return time.monotonic() - start_s


def slowest_scrape_s(daemon):
    times_s = []
    for _ in range(SCRAPES):
        times_s.append(seconds_for(daemon.scrape))
        time.sleep(SCRAPE_S)
    return max(times_s)


def measure(inject):
    with standin_node() as node, scratch_folder() as folder:
        bad, *others = (node.add("h100", "memory") for _ in range(8))
        with capping(folder, bad, *others) as daemon:

            def seconds_until_up_is(value):
                return seconds_for(lambda: daemon.wait_until(lambda: metric(daemon, bad, "up") == value))

            inject(bad)
            times_s = {"gpu_up falls": seconds_until_up_is(0), "slowest scrape": slowest_scrape_s(daemon)}
            bad.recover()
            times_s["rejoins"] = seconds_until_up_is(1)
            inject(bad)
            seconds_until_up_is(0)
            assert all(gpu.lock_mhz for gpu in others), "the good cards lost their caps"
            times_s["SIGTERM to exit"] = seconds_for(daemon.stop)
            assert not any(gpu.lock_mhz for gpu in others), "a good card was left locked"
    return times_s


def main():
    argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__).parse_args()
    found = {fault: measure(inject) for fault, inject in FAULTS.items()}
    columns = [*TARGETS_S, "rejoins"]
    rows = [(fault, *(f"{times_s[column]:.3f} s" for column in columns)) for fault, times_s in found.items()]
    print(format_table(("fault", *columns), rows))
    verdicts = [
        verdict(f"{name} within {limit_s:g} s", all(times_s[name] <= limit_s for times_s in found.values()))
        for name, limit_s in TARGETS_S.items()
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
