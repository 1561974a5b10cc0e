"""Each load and target under dvfsd, beside what else an operator could do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.savings.tables import Table
from benchmarks.servers.inputs import arrivals, h100_model
from benchmarks.servers.runs import Outcome, Targets, held, tuned
from dvfsd.config.records import Latency
from dvfsd.config.schema import ServerTarget
from dvfsd.sim.server import URL
from dvfsd.sim.specs import H100
from testbed.figures import POINT, Row, at_least, at_most, holds, percent, points
from testbed.harness import control

MULTIPLES = (1.25, 2, 4)  # Of the untuned server's mean latencies.
LIMIT_W = 415
EXTRA_MISSES = 2 * POINT
SHARE_OF_HINDSIGHT = 0.85
REPORT_ERROR = 2 * POINT

UNTUNED, BUDGET, LIMIT, HINDSIGHT, DVFSD = (
    "No tuning",
    "5% budget",
    f"{LIMIT_W} W limit",
    "Hindsight",
    "dvfsd",
)
SOURCE = "A modelled H100 server, on others' measured curves and real arrivals."


@dataclass(frozen=True)
class Case:
    kind: str
    load: str
    multiple: float
    targets_s: Targets
    hindsight_mhz: int
    outcomes: dict[str, Outcome]

    @property
    def heading(self) -> Row:
        return {"Arrivals": self.kind, "Load": self.load, "Target": f"{self.multiple:g}x"}

    def saving(self, method: str) -> float:
        return self.outcomes[method].saving(self.outcomes[UNTUNED])

    def missed(self, method: str) -> float:
        return self.outcomes[method].missed_share(self.targets_s)

    @property
    def report_error(self) -> float:
        return abs(self.outcomes[DVFSD].reported_saving - self.saving(DVFSD))


def run_cases(sweeps: Path, serving: Path, seed: int, kind: str, load: str) -> list[Case]:
    """The hindsight clock is the one of least energy that misses no more minutes than dvfsd may."""
    model, requests, name = h100_model(sweeps), arrivals(serving, kind, load, seed), f"{kind}/{load}/{seed}"
    by_clock = {mhz: held(model, requests, mhz) for mhz in H100.clocks_mhz}
    untuned = by_clock[H100.boost_mhz]
    rivals = {
        UNTUNED: untuned,
        BUDGET: tuned(model, requests, control(), name),
        LIMIT: held(model, requests, limit_w=LIMIT_W),
    }
    cases = []
    for multiple in MULTIPLES:
        targets_s = {latency: multiple * spread.mean_s for latency, spread in untuned.latencies.items()}
        most_missed = untuned.missed_share(targets_s) + EXTRA_MISSES
        keeping = (mhz for mhz, outcome in by_clock.items() if outcome.missed_share(targets_s) <= most_missed)
        best_mhz = min(keeping, key=lambda mhz: by_clock[mhz].energy_j)
        entry = ServerTarget(URL, **{latency.value: seconds for latency, seconds in targets_s.items()})
        own = {HINDSIGHT: by_clock[best_mhz], DVFSD: tuned(model, requests, control(servers=(entry,)), name)}
        cases.append(Case(kind, load, multiple, targets_s, best_mhz, rivals | own))
    return cases


def tables(cases: Sequence[Case]) -> Iterator[Table]:
    yield Table(
        "Every case and method", SOURCE, [_detail(case, each) for case in cases for each in case.outcomes]
    )
    yield Table("dvfsd in every case", SOURCE, [_verdict(case) for case in cases])
    yield Table("Means of all cases", SOURCE, [_means(cases, method) for method in cases[0].outcomes])
    kinds = {
        kind: [case for case in cases if case.kind == kind] for kind in dict.fromkeys(c.kind for c in cases)
    }
    yield Table("Against hindsight", SOURCE, [_against(*group) for group in {**kinds, "all": cases}.items()])


def _detail(case: Case, method: str) -> Row:
    figures = {"Saving": percent(case.saving(method)), "Minutes missed": percent(case.missed(method))}
    for latency, spread in case.outcomes[method].latencies.items():
        figures[f"p50, p99 {latency.words}"] = f"{spread.p50_s * 1e3:.1f}, {spread.p99_s * 1e3:.1f} ms"
    return {**case.heading, "Method": method, **figures}


def _verdict(case: Case) -> Row:
    return {
        **case.heading,
        "Saving": percent(case.saving(DVFSD)),
        "Hindsight": f"{percent(case.saving(HINDSIGHT))} at {case.hindsight_mhz} MHz",
        "Minutes missed": at_most(case.missed(DVFSD), case.missed(UNTUNED) + EXTRA_MISSES),
        "Error of the reported saving": at_most(case.report_error, REPORT_ERROR, points),
        "Clock changes": str(case.outcomes[DVFSD].clock_changes),
    }


def _means(cases: Sequence[Case], method: str) -> Row:
    row = {
        "Method": method,
        "Saving": percent(fmean(case.saving(method) for case in cases)),
        "Minutes missed": percent(fmean(case.missed(method) for case in cases)),
    }
    for latency in Latency:
        spreads = [case.outcomes[method].latencies[latency] for case in cases]
        p50_s, p99_s = fmean(each.p50_s for each in spreads), fmean(each.p99_s for each in spreads)
        row[f"p50, p99 {latency.words}"] = f"{p50_s * 1e3:.1f}, {p99_s * 1e3:.1f} ms"
    return row


def _against(kind: str, cases: Sequence[Case]) -> Row:
    own, hindsight = (fmean(case.saving(method) for case in cases) for method in (DVFSD, HINDSIGHT))
    share = own / hindsight
    row: Row = {"Arrivals": kind, DVFSD: percent(own), HINDSIGHT: percent(hindsight)}
    row["Share"] = at_least(share, SHARE_OF_HINDSIGHT) if kind == "all" else percent(share)
    return row | {"More than hindsight": holds(share > 1)} if kind == "changing" else row
