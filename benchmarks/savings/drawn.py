"""Cases that the seed draws, so that nothing can have been tuned on them.

They stand in where no held-out recording has what a mechanism is for: regular phases, a sudden change, a
throttled card, or GPUs with unequal work.
"""

from collections.abc import Sequence
from random import Random

from msgspec.structs import replace

from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import IDLE, KERNELS, SPIN
from dvfsd.sim.specs import A100, H100, V100, CardSpec
from dvfsd.sim.work import Work
from testbed.harness import JOB_S, Outcome, Placement, control, held, play, tuned
from testbed.scenarios.recorded import UNSEEN, Played
from testbed.scenarios.steady import Score
from testbed.scenarios.teams import WAYS_OF_WAITING, Cluster, hosts_of
from testbed.sweeps import Program, with_gpm

CARDS = (V100, A100, H100)
PHASE_S = (4.0, 25.0)
# A few probes, or one misjudged phase, put such a job in debt.
TWO_NODES, TIGHT_BUDGET = Cluster(2, 1), 0.02
BEFORE_CHANGE_S, AFTER_CHANGE_S = (100.0, 300.0), 100.0
HUNGRY = ("tensor", "training", "fp32", "fp64")
POOR_COOLING_RISE_C, LOWERED_LIMIT = (75.0, 90.0), (0.55, 0.85)
STAGE_KERNELS = ("training", "tensor", "decode")
OPAQUE_KNEE = (0.9, 1.5)
STAGES, STAGE_SHARE, ITERATION_S = (2, 3, 4), (0.6, 0.95), (0.2, 0.8)


def _score(specs: Sequence[CardSpec], gpm: bool, steps: Sequence[Step], random: Random) -> Score:
    specs = [with_gpm(spec, gpm) for spec in specs]
    run = tuned(specs, lambda _now: steps, control(), str(random.random()))
    return _against_no_cap(run, specs, steps)


def _against_no_cap(run: Outcome, specs: Sequence[CardSpec], steps: Sequence[Step]) -> Score:
    uncapped = held(specs, lambda _now: steps)
    return Score("drawn", run.saving(uncapped), run.slowdown(uncapped), 0.0, run)


def _phases(programs: Sequence[Program], random: Random) -> list[Step]:
    """Two programs of one card take turns. They come from the thirds that a cap slows most and least."""
    ranked = sorted(programs, key=lambda each: each.rows[0].time_s / each.rows[-1].time_s)
    third = len(ranked) // 3
    pair, phase_s = [random.choice(ranked[:third]), random.choice(ranked[-third:])], random.uniform(*PHASE_S)
    return [Step(program, phase_s, waiting=SPIN) for program in pair] * round(JOB_S / (2 * phase_s))


def phases(programs: Sequence[Program], gpm: bool, seed: int) -> Score:
    random = Random(f"{seed} phases")
    steps = _phases(programs, random)
    return _score([steps[0].work.spec], gpm, steps, random)


def phases_on_nodes(programs: Sequence[Program], gpm: bool, seed: int) -> Score:
    random = Random(f"{seed} phases on nodes")
    steps = _phases(programs, random)
    spec = with_gpm(steps[0].work.spec, gpm)
    hosts = hosts_of(TWO_NODES, spec, random, slowdown_budget=TIGHT_BUDGET)
    (run,) = play(hosts, [Placement(lambda _now: steps, announced=True)], str(random.random()))
    return _against_no_cap(run, [spec] * TWO_NODES.nodes, steps)


def change(gpm: bool, seed: int) -> Score:
    """One process turns from one held-out recording to another, whose work follows the clock in full."""
    random = Random(f"{seed} change")
    before = Played(random.choice(UNSEEN), seed=seed, duration_s=random.uniform(*BEFORE_CHANGE_S))
    after = Played(random.choice(UNSEEN), "clock", seed, AFTER_CHANGE_S)
    return _score([H100], gpm, before.steps() + after.steps(), random)


def hot_card(gpm: bool, seed: int) -> Score:
    random = Random(f"{seed} hot card")
    spec = replace(random.choice(CARDS), full_load_rise_c=random.uniform(*POOR_COOLING_RISE_C))
    return _score([spec], gpm, [Step(KERNELS[random.choice(HUNGRY)], JOB_S)], random)


def limited_card(gpm: bool, seed: int) -> Score:
    random = Random(f"{seed} limited card")
    card = random.choice(CARDS)
    spec = replace(card, limit_w=round(card.limit_w * random.uniform(*LOWERED_LIMIT)))
    return _score([spec], gpm, [Step(KERNELS[random.choice(HUNGRY)], JOB_S)], random)


def _pipeline(work: Work, waiting: Work, gpm: bool, random: Random) -> Score:
    """One stage sets the pace, and the others have slack."""
    shares = [1.0, *(random.uniform(*STAGE_SHARE) for _ in range(random.choice(STAGES) - 1))]
    random.shuffle(shares)
    iteration_s = random.uniform(*ITERATION_S)
    is_long = random.random() < 1 / 2  # Otherwise single waits are too short to show in the counters.
    step = Step(work, iteration_s, tuple(shares), waiting, one_iteration=is_long)
    return _score([random.choice(CARDS)] * len(shares), gpm, [step] * round(JOB_S / iteration_s), random)


def pipeline(waiting: str, gpm: bool, seed: int) -> Score:
    random = Random(f"{seed} pipeline {waiting}")
    return _pipeline(KERNELS[random.choice(STAGE_KERNELS)], WAYS_OF_WAITING[waiting], gpm, random)


def opaque_pipeline(seed: int) -> Score:
    """No counter follows the stages' work, which slows somewhat less than the clock."""
    random = Random(f"{seed} opaque pipeline")
    return _pipeline(replace(KERNELS["fp32"], knee=random.uniform(*OPAQUE_KNEE)), IDLE, False, random)
