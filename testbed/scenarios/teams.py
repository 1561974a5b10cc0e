"""Jobs that span cards and nodes, and nodes whose cards differ."""

import math
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.config.records import Mode
from dvfsd.config.values import format_budget
from dvfsd.gpu.records import Counter, Lever
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import IDLE, KERNELS, SPIN
from dvfsd.sim.nodes import DGX2_POWER_SPREAD, NODES
from dvfsd.sim.specs import GTX_1080_TI, H100, V100, CardSpec
from dvfsd.sim.work import Work
from testbed.cards import GH200, RTX_2080_TI
from testbed.figures import (
    POINT,
    TARGET_BUDGET,
    Row,
    at_least,
    at_most,
    counters,
    holds,
    percent,
    points,
)
from testbed.harness import (
    JOB_S,
    Host,
    Outcome,
    Placement,
    best_saving,
    control,
    held,
    play,
    safe_mhz,
    steady,
    tuned,
)
from testbed.scenarios.steady import REPORTING_ERROR

WAYS_OF_WAITING = {"idle": IDLE, "spinning": SPIN}
SHARE_OF_ONE_GPU = 0.7
SHARE_OF_SLACK = 0.7
ITERATION_S = 0.47  # Long enough for single waits to show in the counters.
IMBALANCE = 0.01  # No job divides quite evenly.
CLOCKS_APART_S, ADRIFT_S = 0.05, 120.0
EARLY_START_S, LATE_START_S = (-20.0, -1.0), (20.0, 60.0)
LATE_EVERY = 4  # One node in this many starts its daemon well into the job.


class Cluster(Struct, frozen=True):
    nodes: int
    gpus: int  # On each node.
    observers: int = 0  # Nodes that only observe.
    synchronised: bool = True
    announced: bool = True
    late_starts: bool = True

    def __str__(self) -> str:
        notes = [
            f"{self.nodes} x {self.gpus} GPUs",
            f"{self.observers} observing" if self.observers else "",
            "" if self.synchronised else "clocks adrift",
            "" if self.announced else "no scheduler",
            "" if self.late_starts else "no late daemon",
        ]
        return ", ".join(filter(None, notes))


SLACK = {
    "GTX 1080 Ti sets the pace, RTX 2080 Ti waits": ((GTX_1080_TI, RTX_2080_TI), (1.0, 0.72)),
    "Four V100 pipeline stages": ((V100,) * 4, (0.7, 0.9, 1.0, 0.8)),
    "Four H100 pipeline stages": ((H100,) * 4, (0.7, 0.9, 1.0, 0.8)),
}
TRANSFERS = {
    "PCIe to a V100": ((V100,), "host_transfer"),
    "PCIe to an H100": ((H100,), "host_transfer"),
    "CPU-GPU link of a GH200": ((GH200,), "c2c_transfer"),
    "Collective on 4 V100s, NVLink": ((V100,) * 4, "collective"),
    "Collective on 4 H100s, NVLink": ((H100,) * 4, "collective"),
    "Collective on 2 RTX 2080 Ti, PCIe": ((RTX_2080_TI,) * 2, "collective"),
}
MIXED = {
    "mixed": NODES["mixed"].specs,
    "mixed-a100": NODES["mixed-a100"].specs,
    "23% apart": (V100, replace(V100, power_scale=1 + DGX2_POWER_SPREAD)),
}


def hosts_of(cluster: Cluster, spec: CardSpec, random: Random, **settings: object) -> list[Host]:
    apart_s = CLOCKS_APART_S if cluster.synchronised else ADRIFT_S
    return [
        Host(
            specs=(spec,) * cluster.gpus,
            config=control(mode=Mode.OBSERVE if node < cluster.observers else Mode.CONTROL, **settings),
            starts_s=random.uniform(
                *(LATE_START_S if cluster.late_starts and node % LATE_EVERY == 1 else EARLY_START_S)
            ),
            clock_error_s=apart_s * node / max(cluster.nodes - 1, 1),
            synchronised=cluster.synchronised,
        )
        for node in range(cluster.nodes)
    ]


def synchronous_case(name: str, spec: CardSpec, work: Work, cluster: Cluster, waiting: str, seed: int) -> Row:
    label = f"{seed} {name} {cluster} {waiting}"
    random = Random(label)
    specs = [spec] * (cluster.nodes * cluster.gpus)
    shares = tuple(1 - random.uniform(0, IMBALANCE) for _ in specs)
    script = steady(work, shares=shares, waiting=WAYS_OF_WAITING[waiting])
    uncapped = held(specs, script)
    (run,) = play(hosts_of(cluster, spec, random), [Placement(script, announced=cluster.announced)], label)
    alone = tuned([spec], steady(work), control(), label).saving(held([spec], steady(work)))
    tunable = cluster.synchronised and not cluster.observers
    share = at_least(run.saving(uncapped) / alone if alone > 0 else 0.0, SHARE_OF_ONE_GPU)
    lowest = at_least(_lowest_cap_mhz(run, spec), safe_mhz(spec, TARGET_BUDGET), "{} MHz".format)
    return {
        "Work": name,
        "Counters": counters(Counter.GPM in spec.counters),
        "Nodes": str(cluster),
        "Waiting": waiting,
        "Slowdown": at_most(run.slowdown(uncapped), TARGET_BUDGET + (POINT if tunable else 0)),
        "Saving": percent(run.saving(uncapped)),
        "Reported": percent(run.reported_saving),
        "Share of one GPU's": share if tunable else share.text,
        "Lowest cap": lowest.text if cluster.synchronised else lowest,
    }


def phases_case(
    spec: CardSpec, cluster: Cluster, budget: float, phases_s: tuple[float, float], seed: int
) -> Row:
    """Memory- and compute-bound phases in turn, so that what the probes found keeps going stale."""
    label, count = f"{seed} {cluster} {phases_s}", cluster.nodes * cluster.gpus
    pair = [
        Step(KERNELS[kernel], phase_s, (1.0,) * count, SPIN)
        for kernel, phase_s in zip(("stream", "fp32"), phases_s, strict=True)
    ]

    def script(_now: object) -> list[Step]:
        return pair * round(JOB_S / sum(phases_s))

    uncapped, hosts = (
        held([spec] * count, script),
        hosts_of(cluster, spec, Random(label), slowdown_budget=budget),
    )
    (run,) = play(hosts, [Placement(script, announced=True)], label)
    gpm, error = Counter.GPM in spec.counters, abs(run.reported_saving - run.saving(uncapped))
    return {
        "Counters": counters(gpm),
        "Nodes": str(cluster),
        "Budget": format_budget(budget),
        "Phases": "{:g} s and {:g} s".format(*phases_s),
        "Slowdown": at_most(run.slowdown(uncapped), budget + POINT),
        "Reported slowdown": percent(run.cards[0].reported.slowdown),
        "Saving": percent(run.saving(uncapped)),
        "Reporting error": at_most(error, REPORTING_ERROR[gpm], points),
    }


def _lowest_cap_mhz(run: Outcome, spec: CardSpec) -> int:
    return min((cap for card in run.cards for _, cap in card.caps if cap), default=spec.boost_mhz)


def slack_case(name: str, kernel: str, waiting: str, long_iterations: bool, seed: int) -> Row:
    specs, shares = SLACK[name]
    step = Step(KERNELS[kernel], JOB_S, shares, WAYS_OF_WAITING[waiting])
    iteration = replace(step, work_s=ITERATION_S, one_iteration=True)

    def script(_now: object) -> list[Step]:
        return [iteration] * round(JOB_S / ITERATION_S) if long_iterations else [step]

    uncapped = held(specs, script)
    run = tuned(specs, script, control(), f"{seed} {name} {kernel} {waiting}")
    pacer = shares.index(max(shares))

    def saving(outcome: Outcome, index: int) -> float:
        return 1 - outcome.cards[index].energy_j / uncapped.cards[index].energy_j

    def possible(index: int) -> float:
        # At a steady clock, the length of an iteration changes neither time nor energy.
        runs = (held(specs, lambda _now: [step], [None] * index + [mhz]) for mhz in specs[index].clocks_mhz)
        return max(saving(each, index) for each in runs if each.slowdown(uncapped) <= TARGET_BUDGET)

    waiters = {index: (saving(run, index), possible(index)) for index in range(len(specs)) if index != pacer}
    return {
        "Case": name,
        "Work": kernel,
        "Waiting": waiting,
        "Iteration": f"{ITERATION_S} s" if long_iterations else "short",
        "Slowdown": at_most(run.slowdown(uncapped), TARGET_BUDGET),
        "Saved on each card with slack": ", ".join(
            f"{percent(got)} of {percent(best)}" for got, best in waiters.values()
        ),
        "Least share": at_least(min(got / best for got, best in waiters.values()), SHARE_OF_SLACK),
        "Job's saving": percent(run.saving(uncapped)),
        "Reported": percent(run.reported_saving),
        "Names the pacer": holds(
            all(any(f"GPU {pacer}" in reason for reason in run.cards[index].reasons) for index in waiters)
        ),
    }


def transfer_case(name: str, budget: float, seed: int) -> Row:
    specs, kernel = TRANSFERS[name]
    script = steady(KERNELS[kernel])
    uncapped = held(specs, script)
    run = tuned(specs, script, control(slowdown_budget=budget), f"{seed} {name}")
    slowdown = run.slowdown(uncapped)
    safe_saving = held(specs, script, [safe_mhz(specs[0], TARGET_BUDGET)] * len(specs)).saving(uncapped)
    return {
        "Case": name,
        "Budget": format_budget(budget),
        "Slowdown": at_most(slowdown, budget) if budget < math.inf else percent(slowdown),
        "Saving": percent(run.saving(uncapped)),
        "Best": percent(best_saving(specs, script, budget)),
        "Beats the safe clock": holds(run.saving(uncapped) > safe_saving),
        "Reported": percent(run.reported_saving),
        "Lowest cap": f"{_lowest_cap_mhz(run, specs[0])} MHz",
    }


def mixed_case(name: str, seed: int) -> list[Row]:
    """Each card runs a job of its own, so that what is learned on one cannot serve another."""
    specs = MIXED[name]
    kernels = [
        "stencil" if index < 2 else ("training", "stream", "fp32")[index % 3] for index in range(len(specs))
    ]
    placements = [Placement(steady(KERNELS[kernel]), (index,)) for index, kernel in enumerate(kernels)]
    rows = []
    for index, run in enumerate(play([Host(specs, control())], placements, f"{seed} {name}")):
        spec, card = specs[index], run.cards[0]
        uncapped = held([spec], placements[index].script)
        baseline_error = abs(card.reported.baseline_j / uncapped.energy_j - 1)
        tunable = spec.levers[0] is not Lever.POWER_LIMIT
        rows.append(
            {
                "Node": name,
                "Card": f"{index}: {spec.name}",
                "Work": kernels[index],
                "True baseline": f"{uncapped.energy_j / 1000:.1f} kJ",
                "Its error": at_most(baseline_error, REPORTING_ERROR[False], points),
                "Slowdown": at_most(run.slowdown(uncapped), TARGET_BUDGET + POINT),
                "Saving": percent(run.saving(uncapped)),
                "Tuned if it can be, else left alone": holds(bool(card.caps) == tunable),
                "Why not": "" if tunable else " ".join(sorted(card.reasons)),
            }
        )
    return rows
