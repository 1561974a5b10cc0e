"""Whatever samples arrive: seeded runs of steady work, garbage, gaps and changes of terms."""

import math
from collections import Counter
from random import Random

import pytest
from msgspec.structs import asdict, replace

from dvfsd.config.records import Mode, PolicyName, WorkClass
from dvfsd.gpu.records import FULL_SPEED, Gpm, Lever, Sample, Traffic
from dvfsd.ledger.records import Totals
from tests.support.policy import BUDGET, COARSE, FINE, IDLE, MEMORY, Node, Work, polls, safe_mhz, started

GARBAGE = (None, 0, 0.0001, 1, -1, 50, 99, 100, 101, 255, 2**32 - 1, 1e300, math.inf, -math.inf, math.nan)
WHOLE_GARBAGE = (None, 0, 1, 4, 0x20, 135, 1000, 2200, 2**32 - 1)
CARDS = (
    FINE,
    COARSE,
    replace(COARSE, clocks_mhz=(405, 960, 1530)),
    replace(COARSE, levers=(Lever.APPLICATION_CLOCKS,), architecture="unknown"),
)
BUDGETS = (0.0, 0.02, 0.05, 0.05, 0.3, math.inf)


def garbage(random):
    def number():
        return random.choice(GARBAGE)

    def traffic():
        return random.choice([None, Traffic(number() or 0, number() or 0)])

    return Sample(
        util_gpu_pct=number(),
        util_mem_pct=number(),
        sm_mhz=random.choice(WHOLE_GARBAGE),
        power_w=number(),
        power_instant_w=number(),
        event_reasons=random.choice(WHOLE_GARBAGE),
        temp_c=number(),
        power_limit_w=number(),
        pids=random.choice([None, (), (0,), (1,), (2, 1), (2**32 - 1,)]),
        media_active=random.choice([None, False, True]),
        energy_j=number(),
        pcie=traffic(),
        nvlink=traffic(),
        gpm=random.choice([None, Gpm(graphics_pct=number(), dram_pct=number(), fp32_pct=number())]),
    )


def distortion(random):
    """Some fields turn to garbage: stuck at one value, new at each poll, or only now and then."""
    names = random.sample(
        Sample.__struct_fields__, random.choice([1, 1, 2, 4, len(Sample.__struct_fields__)])
    )
    stuck, chance = random.choice([garbage(random), None]), random.choice([0.05, 1.0, 1.0])

    def distort(sample):
        if random.random() >= chance:
            return sample
        source = stuck or garbage(random)
        return replace(sample, **{name: getattr(source, name) for name in names})

    return distort


def noise(random):
    share = random.choice([0.0, 0.01, 0.03])

    def distort(sample):
        factor = random.gauss(1, share)
        util_mem_pct = min(100, round(sample.util_mem_pct * factor))
        return replace(sample, util_mem_pct=util_mem_pct, power_instant_w=sample.power_w * factor)

    return distort


def plausible_work(random):
    busy_pct = random.choice([100, 100, 100, 70, 30, 6])
    return Work(
        power_share=random.uniform(0.3, 0.95),
        clock_bound=random.choice([0.0, 0.1, random.random(), 1.0]),
        knee_share=random.uniform(0.3, 1.0),
        dram_pct=random.choice([0, 10, 40, 60, 92]) * busy_pct / 100,
        pipe_pct=random.choice([0, 8, 80]) * busy_pct / 100,
        busy_pct=busy_pct,
        side_nvlink_share=random.choice([0, 0, 0.7]),
    )


def disturb(node, random):
    """Change one thing about one GPU or the node."""
    gpu = random.choice(node.gpus)
    random.choice(
        [
            lambda: gpu.start(plausible_work(random), random.choice([1, 1, 2])),
            lambda: gpu.start(IDLE),
            gpu.vacate,
            lambda: setattr(gpu, "distort", distortion(random)),
            lambda: setattr(gpu, "distort", distortion(random)),
            lambda: setattr(gpu, random.choice(["accepts", "obeys", "answers"]), False),
            lambda: setattr(node, "wall_s", node.wall_s + random.uniform(-4000, 4000)),
            lambda: node.step(random.choice([0.001, 1.5, 7.0, 4000.0])),
            lambda: node.configure(slowdown_budget=random.choice(BUDGETS)),
            lambda: node.configure(min_clocks_mhz=dict.fromkeys(WorkClass, random.randrange(400, 1500))),
            lambda: node.configure(latency_sensitive=random.random() < 0.3),
            lambda: node.configure(mode=random.choice([Mode.CONTROL, Mode.CONTROL, Mode.OBSERVE])),
        ]
    )()


def check_decision(decision, estimate, terms):
    cap_mhz, effect, prediction = decision.setting.cap_mhz, estimate.effect, estimate.prediction
    if cap_mhz is not None:
        assert terms.mode is Mode.CONTROL
        assert cap_mhz in terms.card.clocks_mhz
        fixed = terms.policy is PolicyName.FIXED
        floors = terms.profile.fixed_clocks_mhz if fixed else terms.profile.min_clocks_mhz
        idle = decision.cause == "idle"
        assert cap_mhz >= min(mhz for each, mhz in floors.items() if (each is WorkClass.IDLE) == idle)
    assert decision.reason.endswith(".")
    assert 0 <= effect.slowdown < math.inf
    assert 0 < effect.energy_ratio < math.inf
    assert prediction is None or 0 <= prediction.low_share <= prediction.high_share <= 1


def fuzz(policy, seed):
    """Returns how often each cause came with a cap."""
    random = Random(seed)
    node = Node(
        random.choice(CARDS),
        random.choice([1, 1, 2, 3]),
        policy=policy,
        slowdown_budget=random.choice(BUDGETS[1:]),
        host_watts_per_gpu=random.choice([0, 0, 150]),
    ).run(random.choice([0, 3, 3]))
    shared = plausible_work(random)
    for gpu in node.gpus:
        gpu.start(random.choice([shared, plausible_work(random)]))
    causes, before = Counter(), [asdict(Totals())] * len(node.gpus)
    for _ in range(10):
        for _ in range(polls(random.choice([0.4, 2, 5, 15, 35]))):
            node.step(random.uniform(0.19, 0.21), deliver=random.random() < 0.9)
            snapshot = node.engine.snapshot()
            assert snapshot.health.policy_errors == 0
            for gpu, shown in zip(node.gpus, snapshot.gpus, strict=True):
                check_decision(gpu.decision, shown.estimate, node.engine.terms[gpu.card.uuid])
                causes[gpu.decision.cause] += gpu.decision.setting != FULL_SPEED
            after = [asdict(node.engine.ledger.totals(gpu.card.uuid)) for gpu in node.gpus]
            for earlier, later in zip(before, after, strict=True):
                assert all(earlier[name] <= value < math.inf for name, value in later.items())
            before = after
        for gpu in node.gpus:
            if random.random() < 0.5:
                gpu.accepts = gpu.obeys = gpu.answers = True
                gpu.distort = noise(random)
        disturb(node, random)
    return causes


@pytest.mark.parametrize(
    ("policy", "seeds", "reached"),
    [
        (PolicyName.ADAPTIVE, 16, {"measured", "safe_bound", "idle"}),
        (PolicyName.FIXED, 6, {"fixed", "idle"}),
    ],
    ids=["adaptive", "fixed"],
)
def test_caps_are_supported_and_above_the_floor_and_counters_never_fall(policy, seeds, reached):
    causes = Counter()
    for seed in range(seeds):
        try:
            causes += fuzz(policy, seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert causes.keys() >= reached, "the runs must reach every kind of cap"


LOSSES = {
    "progress": {"util_mem_pct": None, "gpm": None},
    "progress reads zero": {"util_mem_pct": 0, "gpm": Gpm(graphics_pct=100, dram_pct=0, fp32_pct=0)},
    "utilization": {"util_gpu_pct": None},
    "utilization is impossible": {"util_mem_pct": 255},
    "power": {"power_w": None, "power_instant_w": math.nan},
    "clock": {"sm_mhz": 0},
    "everything": asdict(Sample()),
}


@pytest.mark.parametrize("card", [FINE, COARSE], ids=["with GPM", "without"])
@pytest.mark.parametrize("loss", [*LOSSES, "silence"])
def test_lost_signals_end_in_full_speed_or_the_safe_bound(card, loss):
    random = Random(f"{card.name} {loss}")
    node = started(MEMORY, card=card).run(random.uniform(0, 40)).run_until_capped(safe_mhz(card, 2 * BUDGET))
    node.gpu.answers = loss != "silence"
    node.gpu.distort = lambda sample: replace(sample, **LOSSES[loss])
    node.run(10).gpu.forget()
    assert all(cap_mhz is None or cap_mhz >= safe_mhz(card) for cap_mhz in node.run(80).gpu.caps)
