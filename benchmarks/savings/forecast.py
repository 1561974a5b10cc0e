"""What `observe` predicts for a node's mixed jobs, against what `control` then saves on them."""

from collections.abc import Iterator

from benchmarks.savings.recorded import FEW_SEEDS, jobs_of, tuned_jobs
from benchmarks.savings.steady import run_all
from benchmarks.savings.study import MEASURED, RECORDED, Study
from benchmarks.savings.tables import Table
from dvfsd.config.records import Mode
from testbed.figures import counters
from testbed.scenarios.steady import JOBS_ON_A_NODE, node_prediction_row, prediction_row

# Suites that profiles/regenerate.py fits no profile to, but for the programs named here.
HELD_OUT = {
    "V100 microbenchmarks (hkbu-dcgm)": (),
    "A100 (ali-a100)": ("dgemm", "stream", "LAMMPS", "NAMD"),
    "A100 PCIe 40GB (energaizer-a100)": (),
    "A40 (perseus)": (),
}
MOST_PROGRAMS = 46  # Of one suite, taken at even steps, to save time.
NODES = f"A node runs {JOBS_ON_A_NODE} of them, drawn at random."


def observe(study: Study) -> Iterator[Table]:
    programs = study.chosen(study.headline)
    rows = [
        prediction_row(gpm, run_all(study, programs, gpm, mode=Mode.OBSERVE), run_all(study, programs, gpm))
        for gpm in ((True, False) if programs else ())
    ]
    yield Table(
        "What `observe` predicts for the V100 programs, and what `control` then saves", MEASURED, rows
    )


def held_out(study: Study) -> Iterator[Table]:
    rows = []
    for suite in (suite for suite in study.suites if suite.name in HELD_OUT):
        programs = [each for each in study.chosen(suite) if not each.name.endswith(HELD_OUT[suite.name])]
        programs = programs[:: max(len(programs) // MOST_PROGRAMS, 1)]
        has_counters = any(program.has_counters for program in programs)
        for gpm in ((True, False) if has_counters else (False,)) if programs else ():
            figures = node_prediction_row(
                run_all(study, programs, gpm, mode=Mode.OBSERVE), run_all(study, programs, gpm)
            )
            shown = counters(gpm) if has_counters else "none in the sweep"
            rows.append({"Card": suite.name, "Programs": str(len(programs)), "Counters": shown, **figures})
    yield Table("Predictions for programs that no profile was fitted to", f"{MEASURED} {NODES}", rows)


def recorded_observe(study: Study) -> Iterator[Table]:
    jobs, rows = jobs_of(study, seeds=FEW_SEEDS), []
    for gpm in (True, False) if jobs else ():
        observed, controlled = tuned_jobs(study, jobs, gpm, mode=Mode.OBSERVE), tuned_jobs(study, jobs, gpm)
        rows.append({"Counters": counters(gpm), **node_prediction_row(observed, controlled)})
    yield Table("Predictions for the recorded jobs", f"{RECORDED} {NODES}", rows)
