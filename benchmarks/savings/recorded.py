"""The sections on whole jobs that were recorded on a real H100. They need no sweeps."""

from collections.abc import Iterator, Sequence
from itertools import product

from benchmarks.savings.steady import job_table
from benchmarks.savings.study import RECORDED, Study
from benchmarks.savings.tables import Table
from dvfsd.config.load import config_hash
from dvfsd.config.records import SlowdownOf
from dvfsd.config.values import format_budget
from dvfsd.sim.recorded import ANSWERS
from testbed.figures import TARGET_BUDGET, Row, counters
from testbed.harness import control
from testbed.scenarios.recorded import (
    EVERYDAY,
    EVERYDAY_BATCH,
    EVERYDAY_SHARE,
    HEAVY,
    HOUR_S,
    JOB_S,
    UNSEEN,
    UNSEEN_EVERYDAY,
    Played,
    best_cap_mhz,
    best_common_cap_mhz,
    best_common_limit_w,
    capped,
    heavy_summary,
    run_recorded,
    run_synchronous,
    scored,
    summary,
    synchronous_row,
)
from testbed.scenarios.steady import Score
from testbed.scenarios.teams import Cluster

SEEDS, UNSEEN_SEEDS, FEW_SEEDS = 10, 5, 2
WANDER = 0.1
BUDGET_COLUMN = "Over budget by 1 point"
BOTH = (True, False)


def jobs_of(study: Study, names: Sequence[str] = HEAVY, seeds: int = SEEDS, **how: object) -> list[Played]:
    chosen = product(filter(study.wants, names), range(seeds))
    return [Played(name, seed=study.seed + offset, **how) for name, offset in chosen]


def tuned_jobs(study: Study, jobs: Sequence[Played], gpm: bool, **settings: object) -> list[Score]:
    config = control(**settings)
    key = (tuple(jobs), gpm, config_hash(config))
    if key not in study.results:
        study.results[key] = list(study.pool.map(run_recorded, jobs, [gpm] * len(jobs), [config] * len(jobs)))
    return study.results[key]


def _unjudged(row: Row, but: str = "") -> Row:
    return {column: cell if column == but else getattr(cell, "text", cell) for column, cell in row.items()}


def _heavy(study: Study, duration_s: float) -> Iterator[Table]:
    jobs, rows = jobs_of(study, duration_s=duration_s), []
    for gpm in BOTH if jobs else ():
        scores = tuned_jobs(study, jobs, gpm)
        rows.append({"Counters": counters(gpm), **heavy_summary(scores, gpm, duration_s)})
        if study.per_job:
            yield job_table(f"Each recorded job, {counters(gpm)}", RECORDED, scores)
    yield Table(
        f"Jobs that fill the card, for {duration_s / 60:g} minutes, over {SEEDS} seeds", RECORDED, rows
    )


def recorded(study: Study) -> Iterator[Table]:
    return _heavy(study, JOB_S)


def recorded_hour(study: Study) -> Iterator[Table]:
    return _heavy(study, HOUR_S)


def _everyday_rows(
    study: Study, title: str, jobs: Sequence[Played], least_share: float | None
) -> Iterator[Row]:
    for gpm in BOTH if jobs else ():
        scores = tuned_jobs(study, jobs, gpm)
        figures = summary(scores, TARGET_BUDGET, gpm, least_share if gpm else None)
        yield {"Budget of": title, "Counters": counters(gpm), **figures}


def everyday(study: Study) -> Iterator[Table]:
    run_time = {"names": EVERYDAY_BATCH, "slowdown_of": SlowdownOf.RUN_TIME}
    rows = [
        *_everyday_rows(study, "busy time, with the server", jobs_of(study, EVERYDAY), None),
        *_everyday_rows(study, "run time", jobs_of(study, **run_time), EVERYDAY_SHARE[JOB_S]),
        *_everyday_rows(
            study, "run time, with a wandering host", jobs_of(study, wander=WANDER, **run_time), None
        ),
    ]
    yield Table(f"Everyday jobs, for 6 minutes, over {SEEDS} seeds", RECORDED, rows)


def everyday_hour(study: Study) -> Iterator[Table]:
    jobs = jobs_of(study, EVERYDAY_BATCH, duration_s=HOUR_S, slowdown_of=SlowdownOf.RUN_TIME)
    rows = list(_everyday_rows(study, "run time", jobs, EVERYDAY_SHARE[HOUR_S]))
    yield Table(f"Everyday jobs, for an hour, over {SEEDS} seeds", RECORDED, rows)


def unseen(study: Study) -> Iterator[Table]:
    """Jobs that the policy was not tuned on. They are held to what any recorded job is."""
    note = f"{RECORDED.replace('H100', 'H200')} They are played on a simulated H100."
    jobs = jobs_of(study, UNSEEN, UNSEEN_SEEDS)
    by_run_time = jobs_of(study, UNSEEN_EVERYDAY, UNSEEN_SEEDS, slowdown_of=SlowdownOf.RUN_TIME)
    rows = [
        *_everyday_rows(study, "busy time", jobs, None),
        *_everyday_rows(study, "run time", by_run_time, None),
    ]
    for gpm in BOTH if study.per_job and jobs else ():
        yield job_table(f"Each unseen job, {counters(gpm)}", note, tuned_jobs(study, jobs, gpm))
    yield Table(f"Jobs that nothing was tuned on, for 6 minutes, over {UNSEEN_SEEDS} seeds", note, rows)


def recorded_rivals(study: Study) -> Iterator[Table]:
    budget = TARGET_BUDGET
    if not (jobs := jobs_of(study, seeds=FEW_SEEDS)):
        return
    cap_mhz, limit_w = best_common_cap_mhz(jobs, budget), best_common_limit_w(jobs, budget)
    held = {
        "The best single cap for each job": [capped(job, best_cap_mhz(job, budget)) for job in jobs],
        f"The best single cap for all ({cap_mhz} MHz)": [capped(job, cap_mhz) for job in jobs],
        f"The best single power limit for all ({limit_w} W)": [capped(job, limit_w=limit_w) for job in jobs],
    }
    results = {name: list(map(scored, jobs, runs, [budget] * len(jobs))) for name, runs in held.items()}
    rows = [
        {"Policy": name, **_unjudged(summary(scores, budget, True, None))} for name, scores in results.items()
    ]
    yield Table("Other ways of tuning the recorded jobs", RECORDED, rows)


def recorded_budgets(study: Study) -> Iterator[Table]:
    cases = [(answer, TARGET_BUDGET) for answer in ANSWERS if answer != "blend"]
    cases += product(("blend", "clock"), (budget for budget in study.budgets if budget != TARGET_BUDGET))
    rows = []
    for (answer, budget), gpm in product(cases, BOTH) if jobs_of(study) else ():
        jobs = jobs_of(study, seeds=FEW_SEEDS, answer=answer)
        figures = summary(tuned_jobs(study, jobs, gpm, slowdown_budget=budget), budget, gpm, None)
        case = {"Answer to the clock": answer, "Budget": format_budget(budget), "Counters": counters(gpm)}
        rows.append({**case, **_unjudged(figures, but=BUDGET_COLUMN)})
    yield Table("Recorded jobs with other answers to the clock, and other budgets", RECORDED, rows)


def _synchronous_rows(study: Study, jobs: Sequence[Played], cluster: Cluster, **how: bool) -> list[Row]:
    cases = list(product(jobs, BOTH))
    runs = [study.pool.submit(run_synchronous, job, gpm, cluster) for job, gpm in cases]
    return [synchronous_row(run.result(), gpm, **how) for run, (_, gpm) in zip(runs, cases, strict=True)]


def _synchronous(study: Study, cluster: Cluster) -> Table:
    rows = _synchronous_rows(study, jobs_of(study, seeds=1), cluster)
    return Table(f"Each recording as one synchronous job on {cluster}", RECORDED, rows)


def recorded_node(study: Study) -> Iterator[Table]:
    yield _synchronous(study, Cluster(1, 8))


def recorded_fleet(study: Study) -> Iterator[Table]:
    yield _synchronous(study, Cluster(64, 1))


def everyday_teams(study: Study) -> Iterator[Table]:
    jobs = jobs_of(study, EVERYDAY_BATCH, seeds=1, slowdown_of=SlowdownOf.RUN_TIME, wander=WANDER)
    for cluster in (Cluster(1, 4), Cluster(4, 1)):
        rows = _synchronous_rows(study, jobs, cluster, judges_share=False)
        yield Table(
            f"Everyday jobs on {cluster}, under a budget of run time, with a wandering host", RECORDED, rows
        )
