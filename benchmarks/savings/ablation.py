"""What each mechanism of the law earns: a few cases with all of them, and then without that one."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import product
from statistics import fmean

from benchmarks.savings.steady import run_program
from benchmarks.savings.study import Study
from benchmarks.savings.tables import Table
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.recorded import RECORDINGS
from dvfsd.sim.specs import H100, V100
from testbed.figures import TARGET_BUDGET, Row, percent
from testbed.harness import control
from testbed.mechanisms import MECHANISMS, without
from testbed.scenarios import dynamics, recorded, teams
from testbed.scenarios.steady import Score

Case = Callable[[int], Row | Score]  # From a seed.
COLUMNS = {
    "Saving": ("Saving", "Job's saving"),
    "Slowdown": ("Slowdown", "Extra busy time"),
    "Reported": ("Reported",),
}


def _recorded(name: str, gpm: bool, answer: str, budget: float, seed: int) -> Score:
    return recorded.run_recorded(recorded.Played(name, answer, seed), gpm, control(slowdown_budget=budget))


def _cases(study: Study, kind: str) -> list[Case]:
    both, pair = (True, False), [KERNELS["stream"], KERNELS["fp32"]]
    programs, unlimited = study.headline.programs, control(slowdown_budget=math.inf)
    function, arguments = {
        "recorded": (_recorded, product(RECORDINGS, both, ["blend"], [TARGET_BUDGET])),
        "clock": (_recorded, product(RECORDINGS, both, ["clock"], [0.1])),
        "steady": (run_program, product(programs[::4], both, [control()])),
        "unlimited": (run_program, product(programs[::8], [True], [unlimited])),
        "phases": (dynamics.phases_case, product([""], (H100, V100), [pair], (4.0, 15.0, 40.0))),
        "throttled": (dynamics.throttled_case, product(dynamics.THROTTLED)),
        "idle": (dynamics.idle_case, product((H100, V100))),
        "nodes": (recorded.synchronous_case, product(RECORDINGS[::4], both, [teams.Cluster(6, 1)])),
        "slack": (teams.slack_case, product(teams.SLACK, ["training"], teams.WAYS_OF_WAITING, both)),
    }[kind]
    return [partial(function, *each) for each in arguments]


def _run(case: Case, mechanism: str, seed: int) -> tuple[float, float, float, float]:
    """The saving, the slowdown, the error of the reported saving, and the clock changes a minute."""
    with without(mechanism) if mechanism else nullcontext():
        result = case(seed)
    if isinstance(result, Score):
        changes = len(result.outcome.cards[0].caps) * 60 / result.outcome.time_s
        return result.saving, result.slowdown, result.reporting_error, changes
    cells = {column: str(getattr(cell, "text", cell)).rstrip("%") for column, cell in result.items()}
    saving, slowdown, reported = (
        next((float(cells[name]) / 100 for name in names if name in cells), math.nan)
        for names in COLUMNS.values()
    )
    return saving, slowdown, abs(reported - saving), float(cells.get("Changes a minute", math.nan))


def _row(kind: str, mechanism: str, results: Sequence[tuple[float, ...]]) -> Row:
    savings, slowdowns, errors, changes = zip(*results, strict=True)
    return {
        "Cases": kind,
        "Switched off": mechanism or "nothing",
        "Mean saving": f"{fmean(savings):.2%}",
        "Worst slowdown": percent(max(slowdowns)),
        "Mean reporting error": f"{100 * fmean(errors):.2f}",
        "Changes a minute": f"{fmean(changes):.1f}",
    }


def ablation(study: Study) -> Iterator[Table]:
    """--programs chooses among the mechanisms' names."""
    chosen = [name for name in MECHANISMS if study.wants(name)]
    for kind in dict.fromkeys(MECHANISMS[name].cases for name in chosen):
        names = ["", *(name for name in chosen if MECHANISMS[name].cases == kind)]
        rows = [_row(kind, name, study.map(_run, product(_cases(study, kind), [name]))) for name in names]
        yield Table(f"Mechanisms switched off: {kind}", "Simulated, as in the other sections.", rows)
