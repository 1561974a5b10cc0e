"""Cases that the seed draws, so that no constant of the law was tuned on them.

They stand in where no held-out recording has what a mechanism is for: regular phases, a sudden change,
counters that mislead, a throttled card, or GPUs with unequal work. Each family of cases was written to call
on its mechanism, so it shows that the mechanism works, and not how often real jobs need it.
"""

import math
from collections.abc import Sequence
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.sampler.work import MIN_MEMORY_SHARE
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import IDLE, KERNELS, SPIN, Kernel
from dvfsd.sim.specs import A100, H100, V100, CardSpec
from dvfsd.sim.work import Activity, Work
from testbed.harness import JOB_S, Outcome, Placement, control, held, play, tuned
from testbed.scenarios.steady import Score
from testbed.scenarios.teams import WAYS_OF_WAITING, Cluster, hosts_of
from testbed.sweeps import RIPPLE, Program, with_gpm

CARDS = (V100, A100, H100)
PHASE_S = (4.0, 25.0)
# A few probes, or one misjudged phase, put such a job in debt.
TWO_NODES, TIGHT_BUDGET = Cluster(2, 1), 0.02
BEFORE_CHANGE_S, AFTER_CHANGE_S = (100.0, 400.0), 200.0
HUNGRY = ("tensor", "training", "fp32", "fp64")
POOR_COOLING_RISE_C, LOWERED_LIMIT = (75.0, 90.0), (0.55, 0.85)
STAGE_KERNELS = ("training", "tensor", "decode")
OPAQUE_KNEE = (0.9, 1.5)
STAGES, STAGE_SHARE, ITERATION_S = (2, 3, 4), (0.6, 0.95), (0.2, 0.8)
# These span the simulator's own kernels that move many bytes, from decoding to single-precision products.
KNEE, SHARPNESS, INTENSITY = (0.5, 1.5), (2.0, 12.0), (0.15, 0.6)
STREAM_KNEE = (0.5, 0.9)  # A stream is still limited by memory at the boost clock.
# The next two lines are shares of the card's peak.
HEAVY_DRAM, FLOPS, LIGHT_DRAM, LIGHT_INTEGER = (0.3, 0.75), (0.02, 0.3), (0.03, 0.2), (0.01, 0.1)
STEADY_DRAM, BANDWIDTH_ROOF = (0.0, 0.05), 0.92
# On real cards, a job's bytes for each step changed by -3% to +8% at a stretch of about a quarter.
BYTES_DRIFT = (-0.12, 0.32)
FAINT_BAND = 1.25  # Faint work has a utilization.memory within this factor of the least that is trusted.


class Misleading(Struct, frozen=True):
    """A kernel whose DRAM traffic does not quite follow its progress."""

    kernel: Kernel
    drift: float  # Its bytes for each unit of work grow by this share of the stretch.
    steady_dram: float  # Traffic beside it, such as a copy, which no cap slows.

    def at(self, spec: CardSpec, sm_mhz: int) -> Activity:
        activity, stretch = self.kernel.at(spec, sm_mhz), spec.boost_mhz / sm_mhz - 1
        return activity._replace(dram=activity.dram * (1 + self.drift * stretch) + self.steady_dram)


def _score(specs: Sequence[CardSpec], gpm: bool, steps: Sequence[Step], random: Random) -> Score:
    specs = [with_gpm(spec, gpm) for spec in specs]
    run = tuned(specs, lambda _now: steps, control(), str(random.random()))
    return _against_no_cap(run, specs, steps)


def _on_nodes(
    cluster: Cluster, spec: CardSpec, steps: Sequence[Step], random: Random, **settings: object
) -> Score:
    hosts = hosts_of(cluster, spec, random, **settings)
    (run,) = play(hosts, [Placement(lambda _now: steps, announced=True)], str(random.random()))
    return _against_no_cap(run, [spec] * cluster.nodes, steps)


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
    return _on_nodes(
        TWO_NODES, with_gpm(steps[0].work.spec, gpm), steps, random, slowdown_budget=TIGHT_BUDGET
    )


def change(programs: Sequence[Program], gpm: bool, seed: int) -> Score:
    """One process turns from one program to another."""
    random = Random(f"{seed} change")
    before, after = random.sample(programs, 2)
    steps = [Step(before, random.uniform(*BEFORE_CHANGE_S)), Step(after, AFTER_CHANGE_S)]
    return _score([before.spec], gpm, steps, random)


def _kernel(random: Random, **counters: float) -> Kernel:
    knee, sharpness, intensity, ripple = (
        random.uniform(*each) for each in (KNEE, SHARPNESS, INTENSITY, RIPPLE)
    )
    return Kernel(knee, sharpness, intensity, ripple=ripple, **counters)


def _misleading(kernel: Kernel, random: Random) -> Score:
    work = Misleading(kernel, random.uniform(*BYTES_DRIFT), random.uniform(*STEADY_DRAM))
    return _score([random.choice(CARDS)], True, [Step(work, JOB_S)], random)


def misleading_bytes(seed: int) -> Score:
    random = Random(f"{seed} misleading bytes")
    return _misleading(_kernel(random, dram=random.uniform(*HEAVY_DRAM), fp32=random.uniform(*FLOPS)), random)


def light_work(seed: int) -> Score:
    """It waits on latency, and does no floating-point work."""
    random = Random(f"{seed} light work")
    kernel = _kernel(random, dram=random.uniform(*LIGHT_DRAM), integer=random.uniform(*LIGHT_INTEGER))
    return _misleading(kernel, random)


def faint_work(seed: int) -> Score:
    random = Random(f"{seed} faint work")
    card = random.choice(CARDS)
    dram = MIN_MEMORY_SHARE * random.uniform(1, FAINT_BAND) / card.memory_gain
    return _score([card], False, [Step(_kernel(random, dram=dram), JOB_S)], random)


def hot_card(gpm: bool, seed: int) -> Score:
    random = Random(f"{seed} hot card")
    spec = replace(random.choice(CARDS), full_load_rise_c=random.uniform(*POOR_COOLING_RISE_C))
    return _score([spec], gpm, [Step(KERNELS[random.choice(HUNGRY)], JOB_S)], random)


def limited_card(gpm: bool, seed: int) -> Score:
    random = Random(f"{seed} limited card")
    card = random.choice(CARDS)
    spec = replace(card, limit_w=round(card.limit_w * random.uniform(*LOWERED_LIMIT)))
    return _score([spec], gpm, [Step(KERNELS[random.choice(HUNGRY)], JOB_S)], random)


def stream(cluster: Cluster, seed: int) -> Score:
    """A stream that nearly always holds utilization.memory at 100, though it slows as its clock falls."""
    random = Random(f"{seed} saturating on nodes")
    kernel = replace(_kernel(random), knee=random.uniform(*STREAM_KNEE))
    # It would reach the roof at an infinite clock, so a soft knee leaves it less bandwidth.
    kernel = replace(kernel, dram=BANDWIDTH_ROOF * kernel.relative_time(math.inf))
    return _on_nodes(cluster, with_gpm(H100, False), [Step(kernel, JOB_S, waiting=SPIN)], random)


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
