"""What each mechanism of the law earns: cases that it was not tuned on, run with it and without it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain, product
from statistics import fmean, stdev
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.savings import drawn
from benchmarks.savings.dynamics import PHASE_PAIRS
from benchmarks.savings.mechanisms import MECHANISMS, without
from benchmarks.savings.steady import run_program
from benchmarks.savings.study import Study
from benchmarks.savings.tables import Table
from benchmarks.savings.teams import LARGE_CLUSTER
from dvfsd.config.records import SlowdownOf
from testbed.figures import POINT, TARGET_BUDGET, Row, percent
from testbed.harness import control
from testbed.scenarios import recorded, teams
from testbed.scenarios.steady import Score

Case = Callable[[int], Score]  # From a seed.
# Each kind of case takes as many seeds as make at least this many runs. Those on many nodes are slow. Short
# jobs under a slow lock are judged by their overruns, which are rare.
RUNS = 60
OTHER_RUNS = {
    "recorded": 144,
    "varied, slow lock": 120,
    "bursts": 480,
    "changes": 120,
    "misleading bytes": 120,
    "light work": 120,
    "faint work": 120,
    "noisy nodes": 24,
    "nodes with GPM": 12,
    "accumulating nodes": 12,
    "saturated nodes": 24,
    "fleet": 12,
    "long": 12,
    "slack": 48,
    "opaque slack": 120,
    "teams": 36,
    "short, slow lock": 900,
}
MANY_NODES = teams.Cluster(16, 1)  # The boldest node's error grows with their number.
SHORT_S, LONG_S = 60.0, 1800.0
NOTE = "Simulated. Each figure is the one with the mechanism off, less that with it on. Shares are in points."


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


def _cases(study: Study, kind: str) -> list[Case]:
    both, unseen, varied = (True, False), recorded.UNSEEN, recorded.UNSEEN_VARIED
    # No measured curve is held out, so these at least leave out the card that the targets are set for.
    others = [each for suite in study.suites for each in suite.programs if "V100" not in each.spec.name]
    unpaired = [
        each
        for each in study.headline.programs
        if each.name.startswith("hkbu-dcgm/") and not each.name.endswith(tuple(chain(*PHASE_PAIRS)))
    ]
    function, arguments = {
        "recorded": (_recorded, product(_jobs(unseen), both)),
        "varied, clock": (_recorded, product(_jobs(varied, answer="clock"), [True])),
        "varied, slow lock": (_recorded, product(_jobs(varied, answer="slow lock"), [True])),
        "slow lock": (_recorded, product(_jobs(unseen, answer="slow lock"), both)),
        "throttled, slow lock": (
            _recorded,
            product(_jobs(recorded.UNSEEN_THROTTLED, answer="slow lock"), [False]),
        ),
        "bursts": (_recorded, product(_jobs(recorded.UNSEEN_BURSTS), both)),
        "mixes": (_recorded, product(_jobs(varied), [False])),
        "short": (_recorded, product(_jobs(unseen, duration_s=SHORT_S), both)),
        "short, slow lock": (
            _recorded,
            product(_jobs(unseen, duration_s=SHORT_S, answer="slow lock"), [False]),
        ),
        "long": (_recorded, product(_jobs(varied, duration_s=LONG_S), [True])),
        "run time": (
            _recorded,
            product(_jobs(recorded.UNSEEN_OVERLAPPING, slowdown_of=SlowdownOf.RUN_TIME), both),
        ),
        "saturated": (_recorded, product(_jobs(["scan_columns"], answer="clock"), [False])),
        "teams": (
            _synchronous,
            product(_jobs([*varied, *recorded.UNSEEN_BURSTS]), [False], [teams.Cluster(1, 4)]),
        ),
        "accumulating nodes": (
            _synchronous,
            product(_jobs(["train_with_accumulation"]), [False], [MANY_NODES]),
        ),
        "saturated nodes": (drawn.stream, [(MANY_NODES,)]),
        "streams": (drawn.stream, [(teams.Cluster(1, 1),)]),
        "fleet": (_synchronous, product(_jobs(varied), [False], [LARGE_CLUSTER])),
        "noisy nodes": (_synchronous, product(_jobs(varied), [False], [MANY_NODES])),
        "nodes with GPM": (_synchronous, product(_jobs(varied), [True], [MANY_NODES])),
        "other cards": (run_program, product([e for e in others if e.has_counters], [True], [control()])),
        "phases": (drawn.phases, product([unpaired], both)),
        "phases on nodes": (drawn.phases_on_nodes, product([unpaired], both)),
        "changes": (drawn.change, product([unpaired], both)),
        "misleading bytes": (drawn.misleading_bytes, [()]),
        "light work": (drawn.light_work, [()]),
        "faint work": (drawn.faint_work, [()]),
        "limited cards": (drawn.limited_card, product(both)),
        "hot cards": (drawn.hot_card, product(both)),
        "slack": (drawn.pipeline, product(teams.WAYS_OF_WAITING, both)),
        "opaque slack": (drawn.opaque_pipeline, [()]),
    }[kind]
    return [partial(function, *each) for each in arguments]


def _run(case: Case, mechanism: str, offset: int, seed: int) -> Result:
    with without(mechanism) if mechanism else nullcontext():
        score = case(seed + offset)
    changes = len(score.outcome.cards[0].caps) * 60 / score.outcome.time_s
    return Result(score.saving, score.slowdown, score.reporting_error, changes)


def _change(before: Sequence[float], after: Sequence[float], scale: float) -> str:
    """The mean change and its standard error. The runs are paired, since each has the same case and seed."""
    changes = [scale * (new - old) for old, new in zip(before, after, strict=True)]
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
        "Runs over 6%, on and off": "{}, {} of {}".format(*over, len(with_all)),
    }


def ablation(study: Study) -> Iterator[Table]:
    """--programs chooses among the mechanisms' names."""
    chosen = [name for name in MECHANISMS if study.wants(name)]
    for kind in dict.fromkeys(MECHANISMS[name].cases for name in chosen):
        cases = _cases(study, kind)
        offsets = range(math.ceil(OTHER_RUNS.get(kind, RUNS) / len(cases)))
        with_all = study.map(_run, product(cases, [""], offsets))
        rows = [
            _row(name, with_all, study.map(_run, product(cases, [name], offsets)))
            for name in chosen
            if MECHANISMS[name].cases == kind
        ]
        yield Table(f"Mechanisms switched off: {kind}", NOTE, rows)
