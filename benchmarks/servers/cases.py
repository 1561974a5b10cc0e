"""One load and target under dvfsd, beside the best that one fixed clock could do."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.servers.inputs import CLIENTS, LOADS, MINUTE_S, arrivals, h100_model
from benchmarks.servers.runs import Engines, Outcome, Targets, held, tuned
from dvfsd.config.records import Mode
from dvfsd.config.schema import ServerTarget
from dvfsd.sim.server import EDGES_S, URL, ServedModel
from dvfsd.sim.specs import H100
from testbed.figures import POINT
from testbed.harness import control

MULTIPLES = (1.25, 2, 4)  # Of the untuned server's p99, or of its mean.
ARRIVALS = ("steady", "changing", "bursty")
SPECIAL = ("prefill only", "decode only", "eight engines", "closed loop")
LATE_SHARE = 0.01
EXTRA_MISSES = 2 * POINT  # Of the minutes, over the untuned server's. That is less than one minute of a run.
OBSERVED_S = 10 * MINUTE_S
STRIDE = 4  # Energy is level near its least, so the search for it tries only one clock in this many.


class Plan(NamedTuple):
    seed: int
    kind: str
    load: str
    multiple: float
    of_mean: bool = False  # Otherwise the targets are for p99.


class Case(NamedTuple):
    plan: Plan
    saving: float
    reported_saving: float
    forecast_saving: float
    hindsight_saving: float
    hindsight_mhz: int
    missed: float  # The share of late requests or tokens or, for a mean, of minutes that miss.
    most_missed: float


def plans(seed: int) -> Iterator[Plan]:
    """A seed takes one load and one target for each kind of server, and nine in a row take every pair."""
    kinds = [*ARRIVALS, *SPECIAL, ARRIVALS[(seed + seed // 3) % 3]]
    for number, kind in enumerate(kinds):
        load, multiple = list(LOADS)[(seed + number) % 3], MULTIPLES[(seed // 3 + number) % 3]
        yield Plan(seed, kind, load, multiple, of_mean=number == len(kinds) - 1)


def run_case(sweeps: Path, serving: Path, plan: Plan) -> Case:
    model, engines = server_of(sweeps, serving, plan)
    at_clock = cache(partial(held, model, engines))
    untuned = at_clock(None)
    targets_s = targets_of(plan, untuned)
    missed = partial(Outcome.missed_share if plan.of_mean else Outcome.late_share, targets_s=targets_s)
    most_missed = missed(untuned) + EXTRA_MISSES if plan.of_mean else LATE_SHARE
    best_mhz = hindsight_mhz(at_clock, lambda outcome: missed(outcome) <= most_missed)
    servers = (entry_of(plan, targets_s),)
    own = tuned(model, engines, control(servers=servers), str(plan))
    observed = tuned(model, engines, control(servers=servers, mode=Mode.OBSERVE), str(plan), OBSERVED_S)

    def saving(outcome: Outcome) -> float:
        if not model.batching.clients:
            return outcome.saving(untuned)
        # A faster closed loop gets further into the trace, where prompts are of another length. So the
        # untuned server is stopped once it has answered the same requests.
        return outcome.saving(held(model, engines, duration_s=untuned.time_for_s(outcome.tokens)))

    return Case(
        plan=plan,
        saving=saving(own),
        reported_saving=own.reported_saving,
        forecast_saving=observed.forecast_saving,
        hindsight_saving=saving(at_clock(best_mhz)),
        hindsight_mhz=best_mhz,
        missed=missed(own),
        most_missed=most_missed,
    )


def server_of(sweeps: Path, serving: Path, plan: Plan) -> tuple[ServedModel, Engines]:
    model = h100_model(sweeps)
    if plan.kind == "closed loop":
        model = replace(model, batching=replace(model.batching, clients=CLIENTS[plan.load]))
    return model, arrivals(serving, plan.kind, plan.load, plan.seed)


def targets_of(plan: Plan, untuned: Outcome) -> Targets:
    """A percentile's target is on the first of vLLM's bucket edges above the multiple."""
    if plan.of_mean:
        return {latency: plan.multiple * spread.mean_s for latency, spread in untuned.latencies.items()}
    return {
        latency: next(edge_s for edge_s in EDGES_S[latency] if edge_s > plan.multiple * spread.p99_s)
        for latency, spread in untuned.latencies.items()
    }


def entry_of(plan: Plan, targets_s: Targets) -> ServerTarget:
    targets = {latency.value: s if plan.of_mean else {"p99": s} for latency, s in targets_s.items()}
    return ServerTarget(URL, **targets)


def hindsight_mhz(at_clock: Callable[[int], Outcome], keeps: Callable[[Outcome], bool]) -> int:
    """Of the clocks that keep the targets, the one of least energy."""
    clocks = H100.clocks_mhz
    place = bisect_left(clocks[:-1], True, key=lambda mhz: keeps(at_clock(mhz)))
    tried = [clocks[place]]
    for mhz in clocks[place + STRIDE :: STRIDE]:
        if at_clock(mhz).token_j > min(at_clock(each).token_j for each in tried) * (1 + 2 * POINT):
            break
        tried.append(mhz)
    return min((mhz for mhz in tried if keeps(at_clock(mhz))), key=lambda mhz: at_clock(mhz).token_j)
