"""Jobs that were recorded on a real H100, under dvfsd and at the caps that hindsight would choose.

Slowdown is extra busy time unless the job asks for run time, which for a job that pauses grows less.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, partial
from itertools import takewhile
from pathlib import Path
from random import Random
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.config.records import SlowdownOf
from dvfsd.config.schema import Config
from dvfsd.sim.jobs import Step
from dvfsd.sim.kernels import SPIN
from dvfsd.sim.recorded import DECODE_32, RECORDINGS, ROW_S, looped, recording
from dvfsd.sim.specs import H100
from dvfsd.sim.work import Activity, Work
from testbed.figures import POINT, TARGET_BUDGET, Figure, Row, at_least, at_most, counters, percent, points
from testbed.harness import CardOutcome, Outcome, Placement, control, play, tuned
from testbed.scenarios.steady import Score
from testbed.scenarios.teams import Cluster, hosts_of
from testbed.sweeps import with_gpm

JOB_S, HOUR_S = 360.0, 3600.0
# These were not tuned to fill the card, and most leave it idle while their host works.
EVERYDAY = ("host_and_gpu_in_turn", "serve_embeddings", "train_graph_net", "train_waiting_for_loader")
HEAVY = tuple(name for name in RECORDINGS if name not in EVERYDAY)
# A server's measure is busy time.
EVERYDAY_BATCH = tuple(name for name in EVERYDAY if not name.startswith("serve"))
# These were recorded on an H200, after the policy was written. Do not tune on them.
UNSEEN_FOLDER = Path(__file__).parents[1] / "data" / "held_out"
UNSEEN = tuple(sorted(path.stem for path in UNSEEN_FOLDER.glob("*.csv")))
# The mix of work in these varies widely.
UNSEEN_VARIED = ("filter_and_embed", "generate_and_judge", "train_on_mixed_lengths", "transform_and_factor")
# The power limit holds these below the boost clock throughout.
UNSEEN_THROTTLED = ("sample_images", "train_and_evaluate", "train_with_accumulation", "tune_behind_a_loader")
# These serve requests, with long pauses between them.
UNSEEN_BURSTS = ("answer_now_and_then", "transcribe_uploads")
# Their hosts prepare the next batch while the GPU works.
UNSEEN_OVERLAPPING = ("denoise_behind_a_decoder", "tune_behind_a_loader")
UNSEEN_EVERYDAY = ("search_vectors", "train_recurrent", *UNSEEN_OVERLAPPING)
# With GPM and without.
SHARE_OF_BEST = {JOB_S: {True: 0.88, False: 0.75}, HOUR_S: {True: 0.95, False: 0.85}}
EVERYDAY_SHARE = {JOB_S: 0.75, HOUR_S: 0.88}  # With GPM, under a budget of run time.
RUNS_PER_OVERRUN = 50
WORST_SHARE = 0.6
MEAN_ERROR = {True: 1 * POINT, False: 1.5 * POINT}
WORST_ERROR = {True: 2.5 * POINT, False: 3.5 * POINT}
CHANGES_A_MINUTE = 8
SHARE_OF_ONE_GPU = 0.75
WANDER_LEVELS, WANDER_S = (-1.0, -0.5, 0.0, 0.5, 1.0), (5.0, 60.0)  # A host keeps each speed for this long.
LOWEST_MHZ = DECODE_32[0][0]  # The answers to a cap were measured down to this clock.
LIMITS_W = range(800, 195, -5)  # For a tenth of a second, a card draws well over its limit of 700 W.


class Played(Struct, frozen=True):
    """One recording with one answer to the clock. The seed decides where in the recording it starts."""

    name: str
    answer: str = "blend"
    seed: int = 0
    duration_s: float = JOB_S
    slowdown_of: SlowdownOf = SlowdownOf.BUSY_TIME
    wander: float = 0.0  # The host's own speed moves by up to this share, to either side.

    def steps(self, _now: object = None) -> list[Step]:
        random = Random(f"{self.name} {self.seed}")
        played = partial(recording, self.name, self.answer)
        if self.name in UNSEEN:
            played = partial(played, folder=UNSEEN_FOLDER, overlapping_names=UNSEEN_OVERLAPPING)
        rows = len(played(1.0))
        start, steps = int(random.random() * rows), []
        while (done := len(steps)) < round(self.duration_s / ROW_S):
            host_time = 1 + self.wander * random.choice(WANDER_LEVELS)
            spell_s = min(random.uniform(*WANDER_S), self.duration_s - done * ROW_S)
            steps += looped(played(host_time), spell_s, ((start + done) % rows + 0.5) / rows)
        return steps


@cache
def _row_under(work: Work, cap_mhz: int, limit_w: float) -> Activity:
    """A power limit is taken to find its clock at once, for each tenth of a second."""
    activity = work.at(H100, cap_mhz)
    if activity.power_w <= limit_w:
        return activity
    fitting = bisect_right(H100.clocks_mhz, limit_w, key=lambda mhz: work.at(H100, mhz).power_w)
    return work.at(H100, H100.clocks_mhz[max(fitting - 1, 0)])


@lru_cache(maxsize=8)
def _counts(job: Played) -> Counter[Work]:
    return Counter(step.work for step in job.steps())


@cache
def capped(job: Played, cap_mhz: int = H100.boost_mhz, limit_w: float = math.inf) -> Outcome:
    """The job under one cap or one power limit throughout, summed row by row."""
    time_s = energy_j = busy_s = 0.0
    for work, count in _counts(job).items():
        activity = _row_under(work, cap_mhz, limit_w)
        row_s = count * ROW_S / activity.speed
        time_s += row_s
        energy_j += row_s * activity.power_w
        busy_s += row_s * activity.busy
    return Outcome(time_s, (CardOutcome(energy_j, busy_s),))


def slowdown(job: Played, outcome: Outcome) -> float:
    if job.slowdown_of is SlowdownOf.RUN_TIME:
        return outcome.slowdown(capped(job))
    return outcome.cards[0].busy_s / capped(job).cards[0].busy_s - 1


def _best(jobs: Sequence[Played], budget: float, settings: Iterable[int], run: Callable[..., Outcome]) -> int:
    """The setting that saves most, going down until some job is over its budget."""
    within = takewhile(lambda each: all(slowdown(job, run(job, each)) <= budget for job in jobs), settings)
    return max(within, key=lambda each: sum(run(job, each).saving(capped(job)) for job in jobs))


def best_common_cap_mhz(jobs: Sequence[Played], budget: float) -> int:
    return _best(jobs, budget, [mhz for mhz in reversed(H100.clocks_mhz) if mhz >= LOWEST_MHZ], capped)


def best_common_limit_w(jobs: Sequence[Played], budget: float) -> int:
    return _best(jobs, budget, LIMITS_W, lambda job, limit_w: capped(job, limit_w=limit_w))


def best_cap_mhz(job: Played, budget: float) -> int:
    return best_common_cap_mhz([job], budget)


def scored(job: Played, outcome: Outcome, budget: float) -> Score:
    best = capped(job, best_cap_mhz(job, budget)).saving(capped(job))
    return Score(job.name, outcome.saving(capped(job)), slowdown(job, outcome), best, outcome)


def run_recorded(job: Played, gpm: bool, config: Config) -> Score:
    config = replace(config, slowdown_of=job.slowdown_of)
    outcome = tuned([with_gpm(H100, gpm)], job.steps, config, f"{job.seed} {job.name}")
    return scored(job, outcome, config.slowdown_budget)


def overruns(scores: Sequence[Score], budget: float) -> Figure:
    over = sum(each.slowdown > budget + POINT for each in scores)
    return Figure(
        f"{over} of {len(scores)}", f"≤ 1 in {RUNS_PER_OVERRUN}", over * RUNS_PER_OVERRUN <= len(scores)
    )


def share_of_best(scores: Sequence[Score]) -> float:
    """No job is credited with more than its best single cap saves."""
    return sum(each.credited for each in scores) / sum(each.best for each in scores)


def _worst_share(scores: Sequence[Score]) -> float:
    return min(
        share_of_best([run for run in scores if run.name == name]) for name in {e.name for e in scores}
    )


def _shown(scores: Sequence[Score]) -> dict[str, str]:
    """How true the slowdown and the saving are as a person sees them, which may be as ranges."""
    errors = list(zip(*(each.shown_errors for each in scores), strict=True))
    return {
        "Slowdown shown as a range": percent(fmean(not each.shown[0].is_known for each in scores)),
        "Slowdown, saving shown within a point": ", ".join(
            percent(fmean(error <= POINT for error in each)) for each in errors
        ),
        "Their worst errors": ", ".join(points(max(each)) for each in errors),
    }


def summary(
    scores: Sequence[Score], budget: float, gpm: bool, least_share: float | None
) -> dict[str, Figure | str]:
    """What any recorded job is held to. The share of the best saving has a target only if one is given."""
    share = share_of_best(scores)
    figures = {
        "Mean saving": percent(fmean(each.saving for each in scores)),
        "Share of best": at_least(share, least_share) if least_share else percent(share),
        "Worst job's share": percent(_worst_share(scores)),
        "Over budget by 1 point": overruns(scores, budget),
        "Worst slowdown": percent(max(each.slowdown for each in scores)),
    }
    if scores[0].outcome.cards[0].reported.seconds:
        errors = [each.reporting_error for each in scores]
        figures["Mean reporting error"] = at_most(fmean(errors), MEAN_ERROR[gpm], points)
        figures["Worst reporting error"] = points(max(errors))
        figures |= _shown(scores)
        figures["Most changes a minute"] = f"{max(each.changes_a_minute for each in scores):.1f}"
    return figures


def heavy_summary(scores: Sequence[Score], gpm: bool, duration_s: float = JOB_S) -> dict[str, Figure | str]:
    """The jobs that fill the card have further targets."""
    figures = summary(scores, TARGET_BUDGET, gpm, SHARE_OF_BEST[duration_s][gpm])
    changes = max(each.changes_a_minute for each in scores)
    figures["Worst reporting error"] = at_most(
        max(e.reporting_error for e in scores), WORST_ERROR[gpm], points
    )
    figures["Most changes a minute"] = at_most(changes, CHANGES_A_MINUTE, "{:.1f}".format)
    if gpm:
        figures["Worst job's share"] = at_least(_worst_share(scores), WORST_SHARE)
    return figures


def run_synchronous(job: Played, gpm: bool, cluster: Cluster) -> Score:
    """Every GPU plays the recording, and they wait for the slowest after each tenth of a second of it.

    The best saving is that which dvfsd makes on one GPU.
    """
    label, uncapped = f"{job.seed} {job.name}", capped(job)
    hosts = hosts_of(cluster, with_gpm(H100, gpm), Random(label), slowdown_of=job.slowdown_of)
    steps = [replace(step, waiting=SPIN) for step in job.steps()]
    (run,) = play(hosts, [Placement(lambda _now: steps, announced=True)], label)
    saving = 1 - run.energy_j / len(run.cards) / uncapped.energy_j
    base_s = uncapped.time_s if job.slowdown_of is SlowdownOf.RUN_TIME else uncapped.cards[0].busy_s
    alone = run_recorded(job, gpm, control())
    return Score(job.name, saving, (run.time_s - uncapped.time_s) / base_s, alone.saving, run)


def synchronous_row(score: Score, gpm: bool, *, judges_share: bool = True) -> Row:
    share = at_least(score.saving / score.best, SHARE_OF_ONE_GPU)
    return {
        "Job": score.name,
        "Counters": counters(gpm),
        "Slowdown": at_most(score.slowdown, TARGET_BUDGET + POINT),
        "Saving": percent(score.saving),
        "Reported": percent(score.outcome.reported_saving),
        "Share of one GPU's": share if judges_share else share.text,
    }
