"""python -m benchmarks.servers SWEEPS_DIR ARRIVALS_DIR"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.servers.cases import run_cases, tables
from benchmarks.servers.check import model_check
from benchmarks.servers.inputs import LOADS, TRACES
from dvfsd.base.errors import DvfsdError
from testbed.figures import judged


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.servers",
        description="Score latency targets on a modelled server. Exits 1 if a target is missed.",
    )
    parser.add_argument("sweeps", type=Path, metavar="SWEEPS_DIR", help="a folder of measured clock sweeps")
    parser.add_argument("serving", type=Path, metavar="ARRIVALS_DIR", help="a folder with Azure's two traces")
    parser.add_argument("--seed", type=int, default=0, help="for where the traces start, and for noise")
    parser.add_argument("--workers", type=int, choices=range(1, 10), default=2, metavar="N", help="processes")
    arguments = parser.parse_args()

    print(model_check(arguments.sweeps, arguments.serving), flush=True)
    run = partial(run_cases, arguments.sweeps, arguments.serving, arguments.seed)
    with ProcessPoolExecutor(arguments.workers) as pool:
        groups = pool.map(run, *zip(*product(TRACES, LOADS), strict=True))
        cases = [case for group in groups for case in group]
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
