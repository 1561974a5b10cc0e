"""What each mechanism of the law earns: a few cases with all of them, and then without that one."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import product
from statistics import fmean, stdev
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.savings.dynamics import PHASE_PAIRS
from benchmarks.savings.mechanisms import MECHANISMS, without
from benchmarks.savings.slowed import H200_FILE
from benchmarks.savings.steady import run_program
from benchmarks.savings.study import Study
from benchmarks.savings.tables import Table
from benchmarks.savings.teams import LARGE_CLUSTER
from dvfsd.config.records import SlowdownOf
from dvfsd.estimate.curve import FULL_LOAD
from dvfsd.sampler.work import MIN_SIGNAL_SHARE
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.recorded import OVERLAPPING
from dvfsd.sim.specs import H100
from testbed.figures import POINT, TARGET_BUDGET, Row, percent
from testbed.harness import control, held, tuned
from testbed.scenarios import dynamics, recorded, slowed, teams
from testbed.scenarios.steady import Score
from testbed.sweeps import Program, with_gpm

Case = Callable[[int], Row | Score]  # From a seed.
RUNS = 12  # Each kind of case takes as many seeds as make at least this many runs.
# These kinds are quick, and noisy beside what their mechanisms earn, so they take more.
NOISY_KINDS = (
    "real",
    "requests",
    "phases",
    "teams",
    "faint",
    "opaque slack",
    "mixes",
    "varied, clock",
    "varied, slow lock",
)
# Short jobs under a slow lock are judged by their overruns, which are rare, so they take the most.
MORE_RUNS = dict.fromkeys(NOISY_KINDS, 60) | {"short, slow lock": 550}
MANY_NODES = teams.Cluster(16, 1)  # The boldest node's error grows with their number.
SHORT_S, LONG_S = 60.0, 1800.0
FAINT = ("sortingNetworks", "matrixMul", "convolutionTexture")  # Their utilization.memory is near 20%.
NOTE = "Simulated. Each figure is the one with the mechanism off, less that with it on. Shares are in points."
COLUMNS = {
    "Saving": ("Saving", "Job's saving"),
    "Slowdown": ("Slowdown", "Extra busy time"),
    "Reported": ("Reported",),
}


class Result(NamedTuple):
    saving: float
    slowdown: float
    error: float  # Of the reported saving.
    changes: float  # Of the clock, in a minute.


def _recorded(job: recorded.Played, gpm: bool, seed: int) -> Score:
    return recorded.run_recorded(replace(job, seed=seed), gpm, control())


def _jobs(names: Iterable[str], **how: object) -> list[recorded.Played]:
    return [recorded.Played(name, **how) for name in names]


def _synchronous(job: recorded.Played, gpm: bool, cluster: teams.Cluster, seed: int) -> Score:
    return recorded.run_synchronous(replace(job, seed=seed), gpm, cluster)


def _changed(gpm: bool, seed: int) -> Score:
    """The same counters come to stand for work that follows the clock."""
    before, spec = KERNELS["decode"], with_gpm(H100, gpm)

    def script(_now: object) -> list[Step]:
        return [Step(before, 200.0), Step(replace(before, knee=4.0), 100.0)]

    uncapped, run = held([spec], script), tuned([spec], script, control(), f"{seed} changed")
    return Score("changed", run.saving(uncapped), run.slowdown(uncapped), 0.0, run)


def _is_light(program: Program) -> bool:
    at_top = program.at(program.spec, program.spec.boost_mhz)
    load = at_top.dram + at_top.integer + at_top.tensor + at_top.fp64 + at_top.fp32 + at_top.fp16
    return program.has_counters and MIN_SIGNAL_SHARE < load < FULL_LOAD


def _cases(study: Study, kind: str) -> list[Case]:
    both, pair = (True, False), [study.program(f"hkbu-dcgm/{name}") for name in PHASE_PAIRS[1]]
    caches = [each for suite in study.suites for each in suite.programs if "cachebench:" in each.name]
    faint = [each for each in study.headline.programs if each.name.endswith(FAINT)]
    light = [each for suite in study.suites for each in suite.programs if _is_light(each)]
    real = [*((name, path) for path in (slowed.H100_FILE, H200_FILE) for name in slowed.jobs_in(path))]
    varied = recorded.UNSEEN_VARIED
    function, arguments = {
        "real": (slowed.played_case, [(name, gpm, path) for (name, path), gpm in product(real[::2], both)]),
        "recorded": (_recorded, product(_jobs(recorded.UNSEEN), both)),
        "varied, clock": (_recorded, product(_jobs(varied, answer="clock"), [True])),
        "varied, slow lock": (_recorded, product(_jobs(varied, answer="slow lock"), [True])),
        "slow lock": (_recorded, product(_jobs(varied, answer="slow lock"), both)),
        "bursts": (_recorded, product(_jobs(["serve_chat_light"]), [False])),
        "mixes": (_recorded, product(_jobs(varied), [False])),
        "short": (_recorded, product(_jobs(recorded.UNSEEN, duration_s=SHORT_S), both)),
        "short, slow lock": (
            _recorded,
            product(_jobs(recorded.UNSEEN, duration_s=SHORT_S, answer="slow lock"), [False]),
        ),
        "long": (_recorded, product(_jobs(varied, duration_s=LONG_S), [True])),
        "requests": (dynamics.serving_case, product([H100], (0.3, 0.6, 0.9), [False])),
        "run time": (_recorded, product(_jobs(OVERLAPPING, slowdown_of=SlowdownOf.RUN_TIME), both)),
        "teams": (
            _synchronous,
            product(_jobs(["serve_chat_light", "solver_time_steps"]), [False], [teams.Cluster(1, 4)]),
        ),
        "accumulating nodes": (
            _synchronous,
            product(_jobs(["train_with_accumulation"]), [False], [MANY_NODES]),
        ),
        "fleet": (_synchronous, product(_jobs(varied), [False], [LARGE_CLUSTER])),
        "noisy nodes": (_synchronous, product(_jobs(varied), [False], [MANY_NODES])),
        "nodes with GPM": (_synchronous, product(_jobs(varied), [True], [MANY_NODES])),
        "faint": (run_program, product(faint, [False], [control()])),
        "light": (run_program, product(light[::4], [True], [control()])),
        "caches": (run_program, product(caches[::3], both, [control()])),
        "phases": (
            dynamics.phases_case,
            product([""], [with_gpm(pair[0].spec, e) for e in both], [pair], (4.0, 8.0, 25.0)),
        ),
        "changes": (_changed, product(both)),
        "throttled": (dynamics.throttled_case, product(dynamics.THROTTLED)),
        "slack": (
            teams.slack_case,
            product(list(teams.SLACK)[1:], ["training"], teams.WAYS_OF_WAITING, [True]),
        ),
        "opaque slack": (teams.slack_case, product(list(teams.SLACK)[1:2], ["fp32"], ["idle"], both)),
    }[kind]
    return [partial(function, *each) for each in arguments]


def _run(case: Case, mechanism: str, offset: int, seed: int) -> Result:
    with without(mechanism) if mechanism else nullcontext():
        result = case(seed + offset)
    if isinstance(result, Score):
        changes = len(result.outcome.cards[0].caps) * 60 / result.outcome.time_s
        return Result(result.saving, result.slowdown, result.reporting_error, changes)
    cells = {column: str(getattr(cell, "text", cell)).rstrip("%") for column, cell in result.items()}
    saving, slowdown, reported = (
        next((float(cells[name]) / 100 for name in names if name in cells), math.nan)
        for names in COLUMNS.values()
    )
    return Result(saving, slowdown, abs(reported - saving), float(cells.get("Changes a minute", math.nan)))


def _change(before: Sequence[float], after: Sequence[float], scale: float) -> str:
    """The mean change and its standard error. The runs are paired, since each has the same case and seed."""
    changes = [scale * (new - old) for old, new in zip(before, after, strict=True)]
    if any(map(math.isnan, changes)):
        return ""
    return f"{fmean(changes):+.2f} ± {stdev(changes) / math.sqrt(len(changes)):.2f}"


def _row(mechanism: str, with_all: Sequence[Result], without_it: Sequence[Result]) -> Row:
    before, after = (Result(*zip(*results, strict=True)) for results in (with_all, without_it))
    over = (sum(each > TARGET_BUDGET + POINT for each in runs.slowdown) for runs in (before, after))
    return {
        "Switched off": mechanism,
        "Saving": _change(before.saving, after.saving, 100),
        "Slowdown": _change(before.slowdown, after.slowdown, 100),
        "Reporting error": _change(before.error, after.error, 100),
        "Changes a minute": _change(before.changes, after.changes, 1),
        "Worst slowdown, on and off": f"{percent(max(before.slowdown))}, {percent(max(after.slowdown))}",
        "Runs over, on and off": "{}, {} of {}".format(*over, len(with_all)),
    }


def ablation(study: Study) -> Iterator[Table]:
    """--programs chooses among the mechanisms' names."""
    chosen = [name for name in MECHANISMS if study.wants(name)]
    for kind in dict.fromkeys(MECHANISMS[name].cases for name in chosen):
        cases = _cases(study, kind)
        offsets = range(math.ceil(MORE_RUNS.get(kind, RUNS) / len(cases)))
        with_all = study.map(_run, product(cases, [""], offsets))
        rows = [
            _row(name, with_all, study.map(_run, product(cases, [name], offsets)))
            for name in chosen
            if MECHANISMS[name].cases == kind
        ]
        yield Table(f"Mechanisms switched off: {kind}", NOTE, rows)
