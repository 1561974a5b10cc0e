"""The sections on work that changes on one GPU."""

from collections.abc import Iterator
from itertools import product

from msgspec.structs import replace

from benchmarks.savings.study import MEASURED, MODELLED, Study
from benchmarks.savings.tables import Table
from dvfsd.sim.specs import H100, V100
from testbed.scenarios.dynamics import (
    THROTTLED,
    idle_case,
    phases_case,
    serving_case,
    throttled_case,
)
from testbed.sweeps import with_gpm

PHASES_S = (0.4, 1.0, 2.0, 4.0, 8.0, 15.0, 25.0, 40.0)
PHASE_PAIRS = (("vectorAdd", "matrixMul"), ("fastWalshTransform", "sortingNetworks"))
SERVING_LOADS = (0.3, 0.6, 0.9)


def phases(study: Study) -> Iterator[Table]:
    cases = []
    for names, gpm, phase_s in product(PHASE_PAIRS, (True, False), PHASES_S):
        pair = [study.program(f"hkbu-dcgm/{name}") for name in names]
        cases.append((" and ".join(names), with_gpm(pair[0].spec, gpm), pair, phase_s))
    yield Table("Memory- and compute-bound phases on a V100", MEASURED, study.map(phases_case, cases))


def serving(study: Study) -> Iterator[Table]:
    rows = study.map(serving_case, product((H100, V100), SERVING_LOADS, (False, True)))
    yield Table("Serving requests that arrive at random", MODELLED, rows)


def idle(study: Study) -> Iterator[Table]:
    rows = study.map(idle_case, [(H100,), (V100,), (replace(V100, refresh_s=1.0),)])
    yield Table("An idle context, and new work on it", MODELLED, rows)


def throttled(study: Study) -> Iterator[Table]:
    yield Table("Cards that throttle", MODELLED, study.map(throttled_case, [(name,) for name in THROTTLED]))
