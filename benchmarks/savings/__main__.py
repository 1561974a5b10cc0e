"""python -m benchmarks.savings [SWEEPS_DIR]"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.savings import ablation, dynamics, forecast, recorded, slowed, steady, teams
from benchmarks.savings.mechanisms import MECHANISMS
from benchmarks.savings.study import Study
from benchmarks.savings.zheng import zheng
from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.config.values import parse_budget
from dvfsd.sim.recorded import RECORDINGS
from testbed.figures import judged
from testbed.scenarios.slowed import jobs_in
from testbed.sweeps import load_suites

WITHOUT_SWEEPS = (
    *(slowed.real_slowdowns, slowed.played),
    *(recorded.recorded, recorded.everyday, recorded.recorded_rivals, recorded.recorded_budgets),
    *(recorded.recorded_node, recorded.everyday_teams, forecast.recorded_observe),
    *(dynamics.serving, dynamics.idle, dynamics.throttled),
    *(teams.team_phases, teams.slack, teams.transfers, teams.mixed),
    *(recorded.recorded_hour, recorded.everyday_hour, recorded.recorded_fleet, teams.slack_without_signal),
    recorded.unseen,
)
WITH_SWEEPS = (
    *(steady.v100, dynamics.phases, forecast.observe),
    *(steady.rivals, steady.unlimited, steady.cards, forecast.held_out, teams.synchronous, teams.fleet),
    ablation.ablation,
)
# These take hours in all, or show what the method cannot do.
LONG = (*WITHOUT_SWEEPS[-5:], *WITH_SWEEPS[3:])
SECTIONS = {section.__name__: section for section in (*WITHOUT_SWEEPS, *WITH_SWEEPS)}
# The law was tuned on seeds below this.
FIRST_SEED = 17000


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.savings",
        description="Score dvfsd against ground truth in simulated time. "
        "Exits 1 if it misses a target or meets none.",
    )
    parser.add_argument(
        "sweeps",
        type=Path,
        nargs="?",
        metavar="SWEEPS_DIR",
        help="a folder of measured clock sweeps, for the sections that need them",
    )
    parser.add_argument(
        "--sections",
        nargs="+",
        choices=SECTIONS,
        metavar="NAME",
        help=", ".join(SECTIONS),
    )
    parser.add_argument(
        "--budgets",
        nargs="+",
        default=["2%", "5%", "10%"],
        metavar="BUDGET",
        help="for recorded_budgets, v100, rivals and cards",
    )
    parser.add_argument(
        "--programs", nargs="+", default=[], metavar="TEXT", help="only those with this in their name"
    )
    parser.add_argument(
        "--zheng", type=Path, metavar="DIR", help="score only Zheng's series, which are in DIR"
    )
    parser.add_argument("--long", action="store_true", help="also run the sections that take hours in all")
    parser.add_argument("--per-job", action="store_true", help="also print a row for each program")
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="for start times, arrivals and noise")
    parser.add_argument(
        "--workers", type=int, choices=range(1, 257), default=2, metavar="N", help="processes"
    )
    return parser.parse_args()


def run(arguments: argparse.Namespace) -> int:
    if arguments.zheng:
        print(zheng(arguments.zheng))
        return 0
    budgets = [parse_budget(text) for text in arguments.budgets]
    suites = load_suites(arguments.sweeps) if arguments.sweeps else []
    possible = SECTIONS.values() if suites else WITHOUT_SWEEPS
    names = arguments.sections or [each.__name__ for each in possible if arguments.long or each not in LONG]
    met: list[bool] = []
    unjudged = []
    with ProcessPoolExecutor(arguments.workers) as pool:
        study = Study(suites, budgets, arguments.programs, arguments.per_job, arguments.seed, pool)
        if not any(map(study.chosen, suites)) and not any(
            map(study.wants, (*RECORDINGS, *jobs_in(), *MECHANISMS))
        ):
            raise InputError("No program's name holds any text of --programs. --per-job lists the names.")
        for name in names:
            rows = []
            for table in SECTIONS[name](study):
                if table.rows:
                    print(table, flush=True)
                    rows += table.rows
            met += [figure.met for _, figure in judged(rows)]
            if not judged(rows):
                unjudged.append(name)
    if unjudged:
        print(f"Neither met nor missed, since no figure there has a target: {', '.join(unjudged)}.")
    if met:
        print(f"Targets met: {sum(met)}. Targets missed: {met.count(False)}.")
    return 0 if met and all(met) else 1


if __name__ == "__main__":
    try:
        sys.exit(run(_arguments()))
    except DvfsdError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
