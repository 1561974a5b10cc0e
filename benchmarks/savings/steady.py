"""Steady five-minute jobs, one for each measured program, under dvfsd and its rivals."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

from benchmarks.savings.study import MEASURED, Study
from benchmarks.savings.tables import Table
from dvfsd.config.load import config_hash
from dvfsd.config.records import PolicyName
from dvfsd.config.schema import Config
from dvfsd.config.values import format_budget
from testbed.figures import (
    TARGET_BUDGET,
    counters,
    percent,
)
from testbed.harness import best_saving, control, held, steady, tuned
from testbed.scenarios.steady import (
    Score,
    score,
    summary,
    unlimited_row,
)
from testbed.sweeps import HEADLINE, Program, with_gpm

# What makes a program one of the two pure kinds, judged at this share of the top clock: the part of the
# clock's loss that shows in its run time.
KIND_CLOCK_SHARE, COMPUTE_BOUND, MEMORY_BOUND = 0.79, 0.85, 0.2


def run_program(program: Program, gpm: bool, config: Config, seed: int) -> Score:
    spec = with_gpm(program.spec, gpm)
    outcome = tuned([spec], steady(program), config, f"{seed} {program.name}")
    return score(program.name, spec, program, outcome, config.slowdown_budget)


def run_all(study: Study, programs: Sequence[Program], gpm: bool, **settings: object) -> list[Score]:
    config = control(**settings)
    key = (tuple(programs), gpm, config_hash(config))
    if key not in study.results:
        study.results[key] = study.map(run_program, [(program, gpm, config) for program in programs])
    return study.results[key]


def job_table(title: str, source: str, scores: Sequence[Score]) -> Table:
    rows = [
        {
            "Program": each.name,
            "Saving": percent(each.saving),
            "Best": percent(each.best),
            "Lost": percent(each.best - each.credited),
            "Slowdown": percent(each.slowdown),
            "Reported saving": percent(each.outcome.reported_saving),
            "Reported slowdown": percent(each.outcome.cards[0].reported.slowdown),
            "Changes a minute": f"{each.changes_a_minute:.1f}",
            "Last cap": str(next((cap for _, cap in reversed(each.outcome.cards[0].caps) if cap), "none")),
        }
        for each in sorted(scores, key=lambda each: each.credited - each.best)
    ]
    return Table(title, source, rows)


def v100(study: Study) -> Iterator[Table]:
    programs, rows = study.chosen(study.headline), []
    for budget in study.budgets if programs else ():
        for gpm in (True, False):
            scores = run_all(study, programs, gpm, slowdown_budget=budget)
            judged = gpm if budget == TARGET_BUDGET else None
            rows.append(
                {
                    "Budget": format_budget(budget),
                    "Counters": counters(gpm),
                    **summary(scores, budget, judged),
                }
            )
            if study.per_job:
                yield job_table(
                    f"Each V100 program at {format_budget(budget)}, {counters(gpm)}", MEASURED, scores
                )
    yield Table(f"V100 programs ({len(programs)})", MEASURED, rows)


def cards(study: Study) -> Iterator[Table]:
    rows = []
    for suite in study.suites:
        programs = study.chosen(suite)
        if not programs or suite.name == HEADLINE:
            continue
        has_counters = any(program.has_counters for program in programs)
        for budget in study.budgets:
            for gpm in (True, False) if has_counters else (False,):
                scores = run_all(study, programs, gpm, slowdown_budget=budget)
                shown = counters(gpm) if has_counters else "none in the sweep"
                rows.append(
                    {
                        "Card": suite.name,
                        "Budget": format_budget(budget),
                        "Counters": shown,
                        **summary(scores, budget),
                    }
                )
                if study.per_job:
                    yield job_table(f"{suite.name} at {format_budget(budget)}, {shown}", MEASURED, scores)
    note = "Every card is taken to accept locked clocks. Where a sweep has no counters, the card shows none."
    yield Table("Other cards", f"{MEASURED} {note}", rows)


def _held_at(program: Program, sm_mhz: int, best: float) -> Score:
    uncapped, run = (held([program.spec], steady(program), caps) for caps in ((), [sm_mhz]))
    return Score(program.name, run.saving(uncapped), run.slowdown(uncapped), best, run)


def _activity_rule_mhz(program: Program, efficient_mhz: int) -> int:
    """Where GEOPM's rule settles: between an efficient clock and the top one, in step with SM activity."""
    spec, sm_mhz = program.spec, program.spec.boost_mhz
    for _ in range(10):
        wanted_mhz = efficient_mhz + (spec.boost_mhz - efficient_mhz) * program.at(spec, sm_mhz).sm
        sm_mhz = min(spec.clocks_mhz, key=lambda mhz: abs(mhz - wanted_mhz))
    return sm_mhz


def _held_rivals(programs: Sequence[Program], budget: float) -> dict[str, list[Score]]:
    curves = []
    for program in programs:
        best = best_saving([program.spec], steady(program), budget)
        curves.append({mhz: _held_at(program, mhz, best) for mhz in program.spec.clocks_mhz})
    common = sorted(set.intersection(*map(set, curves)))
    safe = [mhz for mhz in common if all(curve[mhz].slowdown <= budget for curve in curves)]
    single_mhz = max(safe, key=lambda mhz: sum(curve[mhz].saving for curve in curves))
    efficient_mhz = max(common, key=lambda mhz: sum(curve[mhz].saving for curve in curves))
    return {
        "No tuning": [curve[max(curve)] for curve in curves],
        f"Best single clock ({single_mhz} MHz)": [curve[single_mhz] for curve in curves],
        f"Clock by SM activity (from {efficient_mhz} MHz)": [
            curve[_activity_rule_mhz(program, efficient_mhz)]
            for program, curve in zip(programs, curves, strict=True)
        ],
        "Best clock for each job": [
            max((each for each in curve.values() if each.slowdown <= budget), key=lambda each: each.saving)
            for curve in curves
        ],
    }


def rivals(study: Study) -> Iterator[Table]:
    programs, rows = study.chosen(study.headline), []
    for budget in study.budgets if programs else ():
        results = _held_rivals(programs, budget)
        for policy, gpm in product((PolicyName.FIXED, PolicyName.ADAPTIVE), (True, False)):
            scores = run_all(study, programs, gpm, slowdown_budget=budget, policy=policy)
            results[f"dvfsd `{policy.value}`, {counters(gpm)}"] = scores
        rows += [
            {"Budget": format_budget(budget), "Policy": policy, **summary(scores, budget)}
            for policy, scores in results.items()
        ]
    note = "The rule on SM activity is GEOPM's, taken at its resting point, so it pays nothing to get there."
    yield Table(f"Policies compared on the V100 programs ({len(programs)})", f"{MEASURED} {note}", rows)


def _kind(program: Program) -> str:
    spec = program.spec
    sm_mhz = round(KIND_CLOCK_SHARE * spec.boost_mhz)
    felt = (1 / program.at(spec, sm_mhz).speed - 1) / (spec.boost_mhz / sm_mhz - 1)
    return (
        "compute-bound" if felt >= COMPUTE_BOUND else "memory-bound" if felt <= MEMORY_BOUND else "in between"
    )


def unlimited(study: Study) -> Iterator[Table]:
    programs, rows = study.chosen(study.headline), []
    for gpm in (True, False):
        scores = run_all(study, programs, gpm, slowdown_budget=math.inf)
        for kind in sorted(set(map(_kind, programs))):
            of_kind = [each for program, each in zip(programs, scores, strict=True) if _kind(program) == kind]
            rows.append(unlimited_row(kind, gpm, of_kind, judged=kind != "in between"))
        if study.per_job:
            yield job_table(f"Each V100 program with no budget, {counters(gpm)}", MEASURED, scores)
    yield Table("V100 programs with `slowdown_budget: unlimited`", MEASURED, rows)
