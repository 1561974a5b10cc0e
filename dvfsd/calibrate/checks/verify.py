"""Timing a job at full speed (held) and under the daemon's caps (tuned), to check what the daemon claims.

The daemon claims a saving of energy and a delay, which it estimates from counters. Here both are measured,
with a stopwatch and the cards' energy counters. A rig is the node under test, with its source of time. The
fixed policy gives each class of work one clock, so under it the estimate for a single cap can be checked too.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from statistics import fmean, stdev
from typing import Protocol

from msgspec import Struct

from dvfsd.base.errors import DvfsdError
from dvfsd.calibrate.command import Launch
from dvfsd.calibrate.comparison import Comparison, busy_share, compare_cap
from dvfsd.calibrate.measuring import poll_until_end, polls
from dvfsd.calibrate.meter import Meter
from dvfsd.calibrate.rig import Rig
from dvfsd.estimate.ranges import Ranged
from dvfsd.gpu.protocol import Gpu
from dvfsd.gpu.records import FULL_SPEED, Card, Setting
from dvfsd.ledger.records import Slowdown, Totals
from dvfsd.policy.records import Terms
from dvfsd.sampler.records import Observation

# Runs are this far apart, so that the daemon sees one job end and has booked it before the next.
PAUSE_S = 2.0
SEVERAL_CAPS = "the cap changed with the class of the work, and the stopwatch cannot tell the caps apart"


class Tuner(Protocol):
    """The daemon, as far as `verify` needs it."""

    def controls(self, uuid: str) -> bool:
        """Whether it may set this GPU's clock."""

    def held(self, uuids: Sequence[str]) -> AbstractContextManager[object]:
        """Keep these GPUs at full speed for the length of the block."""

    def fixed_settings(self) -> Mapping[str, Setting]:
        """The cap of each GPU whose clock the fixed policy has chosen, by UUID."""

    def totals(self) -> Mapping[str, Totals]:
        """Each GPU's totals since the daemon started, by UUID."""


class Run(Struct, frozen=True):
    tuned: bool
    seconds: float
    energy_joules: float  # This is read from the cards, and not from the daemon.
    claimed_saved_joules: float
    # This is of the GPU that was delayed most, since the job waits for that one.
    claimed_delay_seconds: float
    uuids: tuple[str, ...]  # These are the GPUs that the job used.
    # How far below and above each claim the daemon says that the truth may lie.
    claimed_saved_below_joules: float = 0.0
    claimed_saved_above_joules: float = 0.0
    claimed_delay_below_seconds: float = 0.0
    claimed_delay_above_seconds: float = 0.0


class ObservedRun(Struct, frozen=True):
    run: Run
    observations: Mapping[str, Sequence[Observation]]  # By the UUID of each GPU that the job used.


class Spread(Struct, frozen=True):
    mean: float
    deviation: float  # The standard deviation between runs.
    runs: int


class Estimate(Struct, frozen=True):
    """A change from the held runs to the tuned ones, as measured and as the daemon claimed it."""

    measured: float
    standard_error: float
    claimed: float
    # The range in which the counters leave the claim open.
    claimed_low: float
    claimed_high: float


class RunSummary(Struct, frozen=True):
    """The time and the energy of either the held runs or the tuned ones."""

    seconds: Spread
    energy_joules: Spread


class Outcome(Struct, frozen=True):
    held: RunSummary
    tuned: RunSummary
    saving_ratio: Estimate
    slowdown_ratio: Estimate


def alternate(
    rig: Rig, tuner: Tuner, launch: Launch, gpus: Sequence[Gpu], visible: Sequence[Card], pairs: int
) -> Iterator[ObservedRun]:
    """Run the job once to warm the caches, and then held and tuned by turns. The caller drops the first."""
    for tuned in (False, *(False, True) * pairs):
        with nullcontext() if tuned else tuner.held([gpu.card.uuid for gpu in gpus]):
            watched = _run(rig, tuner, launch, gpus, visible, tuned)
        # Later runs watch and hold only the GPUs that the job turned out to use.
        gpus = [gpu for gpu in gpus if gpu.card.uuid in watched.run.uuids]
        yield watched


def compare(runs: Sequence[Run]) -> Outcome:
    tuned_runs = [run for run in runs if run.tuned]
    held, tuned = _summarise([run for run in runs if not run.tuned]), _summarise(tuned_runs)
    energy, energy_error = _ratio(tuned.energy_joules, held.energy_joules)
    time, time_error = _ratio(tuned.seconds, held.seconds)
    used_j, seconds = tuned.energy_joules.mean, tuned.seconds.mean
    saving = Totals(
        energy_j=used_j,
        baseline_j=used_j + fmean(run.claimed_saved_joules for run in tuned_runs),
        saved_below_j=fmean(run.claimed_saved_below_joules for run in tuned_runs),
        saved_above_j=fmean(run.claimed_saved_above_joules for run in tuned_runs),
    ).ranged_saving()
    slowdown = Slowdown(
        seconds,
        seconds,
        fmean(run.claimed_delay_seconds for run in tuned_runs),
        fmean(run.claimed_delay_below_seconds for run in tuned_runs),
        fmean(run.claimed_delay_above_seconds for run in tuned_runs),
    ).ranged()
    return Outcome(
        held,
        tuned,
        saving_ratio=Estimate(1 - energy, energy_error, *(saving or Ranged())),
        slowdown_ratio=Estimate(time - 1, time_error, *(slowdown or Ranged())),
    )


def compare_fixed_caps(
    terms: Mapping[str, Terms], name: str, runs: Sequence[ObservedRun]
) -> list[Comparison]:
    """Compare each tuned run that had a fixed cap with the held run before it. `terms` are by UUID."""
    found = []
    for held, tuned in zip(runs[::2], runs[1::2], strict=True):
        measured = tuned.run.seconds / held.run.seconds - 1
        by_gpu = [
            comparison
            for uuid, seen in tuned.observations.items()
            if (comparison := _compare_gpu(terms[uuid], name, measured, held, seen))
        ]
        if by_gpu:
            # The job waits for the GPU that is slowed most. One with a remark has no estimate and may be
            # that GPU, so it ranks highest.
            found.append(max(by_gpu, key=lambda each: (bool(each.remark), each.likeliest_ratio or 0.0)))
    return found


def _compare_gpu(
    terms: Terms, name: str, measured: float, held: ObservedRun, tuned: Sequence[Observation]
) -> Comparison | None:
    caps_mhz = {seen.setting.cap_mhz for seen in tuned if seen.setting.cap_mhz and seen.is_busy}
    if not caps_mhz:
        return None
    cap_mhz = min(caps_mhz)
    if len(caps_mhz) > 1:
        return Comparison(name, cap_mhz, measured, remark=SEVERAL_CAPS)
    uncapped = held.observations[terms.card.uuid]
    capped = [seen for seen in tuned if seen.setting.cap_mhz]
    # The policy leaves new work at full speed for some seconds, which the stopwatch counts too.
    uncapped_busy_s = sum(
        seen.window_s * (seen.busy_share or 0.0) for seen in tuned if not seen.setting.cap_mhz
    )
    all_busy_s = busy_share(uncapped) * held.run.seconds
    capped_share = 1 - uncapped_busy_s / all_busy_s if all_busy_s > uncapped_busy_s else 0.0
    return compare_cap(terms, name, cap_mhz, measured, uncapped, capped, capped_share)


def _run(
    rig: Rig, tuner: Tuner, launch: Launch, gpus: Sequence[Gpu], visible: Sequence[Card], tuned: bool
) -> ObservedRun:
    meters = [Meter(gpu, rig) for gpu in gpus]
    before = tuner.totals()
    for meter in meters:
        meter.poll(FULL_SPEED)
        meter.start()
    start_s = rig.now_s()
    with launch(visible) as ended:
        end_s = poll_until_end(polls(rig, meters, in_force=tuner.fixed_settings if tuned else dict), ended)
        used = [meter for meter in meters if any(seen.jobs or seen.busy_share for seen in meter.observations)]
        energy_j = sum(meter.energy_j(end_s) for meter in used)
    if not used:
        indices = ", ".join(str(gpu.card.index) for gpu in gpus)
        raise DvfsdError(
            f"the job was not seen on any of the GPUs watched ({indices}). Name its own with --gpu."
        )
    rig.sleep(PAUSE_S)
    after, uuids = tuner.totals(), tuple(meter.card.uuid for meter in used)
    if any(
        uuid not in before or after.get(uuid, Totals()).energy_j < before[uuid].energy_j for uuid in uuids
    ):
        raise DvfsdError(
            "the daemon restarted or lost a GPU during a run. See `dvfsd status`, then try again."
        )
    claims = [after[uuid].since(before[uuid]) for uuid in uuids]
    slowest = max(claims, key=lambda each: each.added_run_s)
    run = Run(
        tuned=tuned,
        seconds=end_s - start_s,
        energy_joules=energy_j,
        claimed_saved_joules=sum(each.saved_j for each in claims),
        claimed_delay_seconds=slowest.added_run_s,
        uuids=uuids,
        claimed_saved_below_joules=sum(each.saved_below_j for each in claims),
        claimed_saved_above_joules=sum(each.saved_above_j for each in claims),
        claimed_delay_below_seconds=slowest.added_run_below_s,
        claimed_delay_above_seconds=slowest.added_run_above_s,
    )
    return ObservedRun(run, {meter.card.uuid: meter.observations for meter in used})


def _summarise(runs: Sequence[Run]) -> RunSummary:
    return RunSummary(_spread([run.seconds for run in runs]), _spread([run.energy_joules for run in runs]))


def _spread(values: Sequence[float]) -> Spread:
    return Spread(fmean(values), stdev(values), len(values))


def _ratio(top: Spread, bottom: Spread) -> tuple[float, float]:
    """The ratio of two means, and its standard error."""
    ratio = top.mean / bottom.mean
    return ratio, ratio * math.hypot(*(s.deviation / s.mean / math.sqrt(s.runs) for s in (top, bottom)))
