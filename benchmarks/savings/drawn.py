"""Cases that the seed draws, so that nothing can have been tuned on them.

They stand in where no held-out recording has what a mechanism is for: regular phases, a sudden change, a
throttled card, or GPUs with unequal work.
"""

from collections.abc import Sequence
from random import Random

from msgspec.structs import replace

from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import KERNELS
from dvfsd.sim.specs import A100, H100, V100, CardSpec
from testbed.harness import JOB_S, control, held, tuned
from testbed.scenarios.recorded import UNSEEN, Played
from testbed.scenarios.steady import Score
from testbed.scenarios.teams import WAYS_OF_WAITING
from testbed.sweeps import Program, with_gpm

CARDS = (V100, A100, H100)
PHASE_S = (4.0, 25.0)
BEFORE_CHANGE_S, AFTER_CHANGE_S = (100.0, 300.0), 100.0
HUNGRY = ("tensor", "training", "fp32", "fp64")
POOR_COOLING_RISE_C, LOWERED_LIMIT = (75.0, 90.0), (0.55, 0.85)
STAGES, STAGE_SHARE, ITERATION_S = (2, 3, 4), (0.6, 0.95), (0.2, 0.8)


def _score(specs: Sequence[CardSpec], gpm: bool, steps: Sequence[Step], random: Random) -> Score:
    specs = [with_gpm(spec, gpm) for spec in specs]
    uncapped = held(specs, lambda _now: steps)
    run = tuned(specs, lambda _now: steps, control(), str(random.random()))
    return Score("drawn", run.saving(uncapped), run.slowdown(uncapped), 0.0, run)


def phases(programs: Sequence[Program], gpm: bool, seed: int) -> Score:
    """Two programs of one card take turns. They come from the thirds that a cap slows most and least."""
    random, third = Random(f"{seed} phases"), len(programs) // 3
    ranked = sorted(programs, key=lambda each: each.rows[0].time_s / each.rows[-1].time_s)
    pair, phase_s = [random.choice(ranked[:third]), random.choice(ranked[-third:])], random.uniform(*PHASE_S)
    steps = [Step(program, phase_s) for program in pair] * round(JOB_S / (2 * phase_s))
    return _score([pair[0].spec], gpm, steps, random)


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


def pipeline(kernels: Sequence[str], waiting: str, gpm: bool, seed: int) -> Score:
    """One stage sets the pace, and the others have slack."""
    random = Random(f"{seed} pipeline {waiting}")
    shares = [1.0, *(random.uniform(*STAGE_SHARE) for _ in range(random.choice(STAGES) - 1))]
    random.shuffle(shares)
    work, iteration_s = KERNELS[random.choice(kernels)], random.uniform(*ITERATION_S)
    is_long = random.random() < 1 / 2  # Otherwise single waits are too short to show in the counters.
    step = Step(work, iteration_s, tuple(shares), WAYS_OF_WAITING[waiting], one_iteration=is_long)
    return _score([random.choice(CARDS)] * len(shares), gpm, [step] * round(JOB_S / iteration_s), random)
