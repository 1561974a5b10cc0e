"""The sections on jobs that span cards and nodes, and on nodes whose cards differ."""

import math
from collections.abc import Iterator
from itertools import product

from benchmarks.savings.study import MEASURED, MODELLED, Study
from benchmarks.savings.tables import Table
from dvfsd.gpu.records import Counter
from dvfsd.sim.specs import H100, V100
from testbed.figures import TARGET_BUDGET
from testbed.scenarios.teams import (
    MIXED,
    SLACK,
    TRANSFERS,
    WAYS_OF_WAITING,
    Cluster,
    mixed_case,
    phases_case,
    slack_case,
    synchronous_case,
    transfer_case,
)
from testbed.sweeps import with_gpm

# Their run time rises steadily as the clock falls, so the budget is what stops the descent.
SLOPED_PROGRAMS = ("hkbu-dcgm/transpose", "hkbu-dcgm/BlackScholes")


SMALL_CLUSTERS = (
    Cluster(1, 8),
    Cluster(2, 2),
    Cluster(2, 2, late_starts=False),
    Cluster(2, 2, announced=False),
    Cluster(4, 1, observers=2),
    Cluster(2, 2, synchronised=False),
)
LARGE_CLUSTER = Cluster(64, 1)
PHASES_S = ((15.0, 15.0), (40.0, 40.0), (20.0, 100.0))  # The memory-bound one, then the compute-bound one.


def _synchronous_table(study: Study, title: str, *choices: tuple) -> Table:
    cases = []
    for name, gpm, cluster, waiting in product(*choices):
        program = study.program(name)
        cases.append((name.partition("/")[2], with_gpm(program.spec, gpm), program, cluster, waiting))
    note = "The waiting is modelled. The second daemon of every four starts 20 to 60 s into the job."
    return Table(title, f"{MEASURED} {note}", study.map(synchronous_case, cases))


def synchronous(study: Study) -> Iterator[Table]:
    choices = (SLOPED_PROGRAMS, (True, False), SMALL_CLUSTERS, tuple(WAYS_OF_WAITING))
    yield _synchronous_table(study, "Synchronous jobs on V100s", *choices)


def fleet(study: Study) -> Iterator[Table]:
    choices = (SLOPED_PROGRAMS[:1], (True, False), (LARGE_CLUSTER,), tuple(WAYS_OF_WAITING))
    yield _synchronous_table(study, "A synchronous job on 64 nodes", *choices)


def team_phases(study: Study) -> Iterator[Table]:
    clusters = (Cluster(1, 2, late_starts=False), Cluster(2, 1, late_starts=False))
    rows = study.map(phases_case, product((H100, V100), clusters, (0.02, TARGET_BUDGET), PHASES_S))
    yield Table("Memory- and compute-bound phases on two GPUs", MODELLED, rows)


def _slack_cases(*, has_signal: bool) -> Iterator[tuple]:
    """Without GPM, FP32 work shows no progress, so a card that spins cannot be told from one that works."""
    for name, kernel, waiting, long in product(SLACK, ("training", "fp32"), WAYS_OF_WAITING, (False, True)):
        has_gpm = all(Counter.GPM in spec.counters for spec in SLACK[name][0])
        if (has_gpm or (kernel, waiting) != ("fp32", "spinning")) == has_signal:
            yield name, kernel, waiting, long


def slack(study: Study) -> Iterator[Table]:
    yield Table(
        "Cards that wait for a slower one", MODELLED, study.map(slack_case, _slack_cases(has_signal=True))
    )


def slack_without_signal(study: Study) -> Iterator[Table]:
    rows = study.map(slack_case, _slack_cases(has_signal=False))
    yield Table("Cards that spin while they wait, and show no progress", MODELLED, rows)


def transfers(study: Study) -> Iterator[Table]:
    cases = [*product(TRANSFERS, [TARGET_BUDGET]), ("Collective on 4 V100s, NVLink", math.inf)]
    yield Table("Transfers and collectives", MODELLED, study.map(transfer_case, cases))


def mixed(study: Study) -> Iterator[Table]:
    nodes = study.map(mixed_case, [(name,) for name in MIXED])
    yield Table("Mixed nodes", MODELLED, [row for rows in nodes for row in rows])
