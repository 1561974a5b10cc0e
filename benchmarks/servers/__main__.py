"""python -m benchmarks.servers SWEEPS_DIR ARRIVALS_DIR"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.servers.cases import ARRIVALS, SPECIAL, plans, run_case
from benchmarks.servers.check import model_check
from benchmarks.servers.tables import tables
from dvfsd.base.errors import DvfsdError
from testbed.figures import judged


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.servers",
        description="Score latency targets on a modelled server. Exits 1 if a target is missed.",
    )
    parser.add_argument("sweeps", type=Path, metavar="SWEEPS_DIR", help="a folder of measured clock sweeps")
    parser.add_argument("serving", type=Path, metavar="ARRIVALS_DIR", help="a folder with Azure's two traces")
    parser.add_argument("--seed", type=int, default=0, help="the first; a seed sets where the traces start")
    parser.add_argument("--seeds", type=int, choices=range(1, 100), default=1, metavar="N", help="how many")
    parser.add_argument("--kinds", nargs="+", choices=ARRIVALS + SPECIAL, default=ARRIVALS + SPECIAL)
    parser.add_argument("--workers", type=int, choices=range(1, 10), default=2, metavar="N", help="processes")
    arguments = parser.parse_args()

    print(model_check(arguments.sweeps, arguments.serving), flush=True)
    seeds = range(arguments.seed, arguments.seed + arguments.seeds)
    planned = [plan for seed in seeds for plan in plans(seed) if plan.kind in arguments.kinds]
    with ProcessPoolExecutor(arguments.workers) as pool:
        cases = list(pool.map(partial(run_case, arguments.sweeps, arguments.serving), planned))
    met = []
    for table in tables(cases):
        print(table)
        met += [figure.met for _, figure in judged(table.rows)]
    print(f"Targets met: {sum(met)}. Targets missed: {met.count(False)}.")
    return 0 if all(met) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except DvfsdError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
