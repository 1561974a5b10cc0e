"""The policy's entry point: first an estimate of each observation, and then a decision for each GPU.

An observation is one poll of a GPU, and its estimate says what the cap in force saved and cost. A GPU's terms
are the settings in force for it, and `Tracked` holds all that is known of it.

Under the adaptive policy each job has a law, the controller that chooses its caps. The law's team is the
job's GPUs on this node, and it keeps an account of delay for each. A job's pace is its speed as all of those
GPUs show it together.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from dvfsd.base.instant import Instant
from dvfsd.config.records import Mode, PolicyName, SlowdownOf
from dvfsd.estimate.ranges import Ranged
from dvfsd.estimate.rows import Spent
from dvfsd.gpu.records import FULL_SPEED
from dvfsd.policy.adaptive.decide import decide_adaptive
from dvfsd.policy.adaptive.law import Law
from dvfsd.policy.adaptive.teams.pace import Pace
from dvfsd.policy.adaptive.teams.team import Team
from dvfsd.policy.deep_idle import expected_saving
from dvfsd.policy.fixed import decide_fixed
from dvfsd.policy.idle import decide_idle, is_held_idle, wake_debt_s
from dvfsd.policy.latency.decide import decide_served
from dvfsd.policy.obstacles import FAILED, SILENT, is_spared, obstacle
from dvfsd.policy.predict import Forecaster
from dvfsd.policy.records import Decision, Estimate, Terms
from dvfsd.policy.tracked import Tracked
from dvfsd.policy.watch import SILENT_S
from dvfsd.sampler.records import Amounts, Observation

log = logging.getLogger(__name__)

# By NVML's documentation, utilization may have a new value as seldom as this.
SLOWEST_REFRESH_S = 1.0
_OBSERVED = Decision(FULL_SPEED, "Left as it is, because the mode is observe.", cause="observe")
_ALONE = Pace(())  # The pace of a job that has no other GPU here.


class Policy:
    """Estimates and decides for all of the node's GPUs, job by job.

    A fault in here costs one job its caps, and never the daemon, which must live to restore the others.
    """

    def __init__(self) -> None:
        self.errors = 0
        self._gpus: dict[str, Tracked] = {}
        self._jobs: dict[str, dict[str, Tracked]] = {}
        self._laws: dict[str, Law] = {}  # The adaptive policy's control law for each job.
        self._forecasters: dict[str, Forecaster] = defaultdict(Forecaster)

    def observe(self, terms: Mapping[str, Terms], observations: Sequence[Observation]) -> list[Estimate]:
        """Learn from the observations that are new since the last call, and give an estimate for each."""
        self._gpus = {uuid: gpu for uuid, gpu in self._gpus.items() if uuid in terms}
        for uuid, gpu in self._gpus.items():
            gpu.terms = terms[uuid]
        for seen in observations:
            if seen.uuid not in self._gpus:
                self._gpus[seen.uuid] = Tracked(terms[seen.uuid], seen)
            self._gpus[seen.uuid].note(seen)
        self._jobs = defaultdict(dict)
        for uuid, gpu in self._gpus.items():
            # `jobs` is () on a GPU with no process, and None if that cannot be told.
            if gpu.terms.team or gpu.watch.latest.jobs != ():
                self._jobs[gpu.job][uuid] = gpu
        paces = {}
        for job, gpus in self._jobs.items():
            if len(gpus) > 1:
                _share_strictest_measure(gpus.values())
                paces[job] = Pace(gpus.values())
        estimates = []
        for seen in observations:
            gpu = self._gpus[seen.uuid]
            try:
                pace = paces.get(gpu.job, _ALONE)
                estimates.append(Estimate() if gpu.failed else self._estimate(gpu, seen, pace))
            except Exception:
                self._fail([gpu, *self._jobs.get(gpu.job, {}).values()])
                estimates.append(Estimate())
        return estimates

    def decide(self, terms: Mapping[str, Terms], now: Instant) -> dict[str, Decision]:
        self._laws = {
            job: self._laws.get(job) or Law(now.monotonic_s, Team(gpus.values()))
            for job, gpus in self._jobs.items()
        }
        decisions = dict.fromkeys(terms, SILENT)
        empty = [(None, {uuid: gpu}) for uuid, gpu in self._gpus.items() if gpu.job not in self._jobs]
        for law, gpus in [*zip(self._laws.values(), self._jobs.values(), strict=True), *empty]:
            try:
                decisions |= _decide_job(law, gpus, now)
            except Exception:
                self._fail(gpus.values())
                decisions |= dict.fromkeys(gpus, FAILED)
        return decisions

    def _fail(self, gpus: Iterable[Tracked]) -> None:
        self.errors += 1
        log.exception("The policy failed, so one job runs with no cap until it ends. Please report this.")
        for gpu in gpus:
            gpu.failed = True

    def _estimate(self, gpu: Tracked, seen: Observation, pace: Pace) -> Estimate:
        """Feed one observation to the GPU's estimator and its account, and say what its setting did."""
        law = self._laws.get(gpu.job)
        law = law if law and law.team.tuned else None
        team, cap_mhz, work = law.team if law else None, gpu.cap_in_force(seen), seen.work
        gpu.estimator.follow(gpu.terms)
        if work and seen.jobs != () and not seen.setting.memory_mhz:  # The model knows one memory clock.
            own_share = work.busy_s / work.seconds
            job_busy_s = work.seconds * pace.busy_share(gpu, own_share, team) if work.is_busy else work.busy_s
            # A window is attributable if no other GPU's cap can have set its pace.
            attributable = law is None or law.is_attributable(seen, work.seconds)
            # An uncapped GPU that may have waited for capped nodes gives no fair sample of uncapped power.
            held_back = team and team.is_held_back(work, cap_mhz, attributable=attributable)
            gpu.estimator.add(
                seen,
                work,
                cap_mhz,
                job_busy_s=job_busy_s,
                attributable=attributable,
                shows_power=not held_back,
            )
        busy_share, job_slowdown = pace.busy_share(gpu, seen.busy_share or 0.0, team), Ranged()
        if law and seen.uuid in law.team.tuned:
            _charge(law, gpu, seen, cap_mhz, busy_share)
            job_slowdown = pace.slowdown(gpu, cap_mhz, law.team) if cap_mhz else Ranged()
        if effect := gpu.deep_idle.effect(seen, gpu.terms.card):
            return Estimate(effect, tuned=True, deep_idle=True)
        prediction = self._forecasters[seen.uuid].predict(gpu)
        # Only a GPU that is observed or opted out has a prediction, which is what tuning it might save.
        tuned = gpu.terms.mode is Mode.CONTROL and prediction is None and not is_spared(gpu.terms, seen)
        # This is what deep idle, which also lowers the memory clock, might save beyond that prediction.
        further = expected_saving(gpu.terms, gpu.watch) - prediction.likely_share if prediction else 0.0
        return Estimate(
            gpu.effect(seen, busy_share, job_slowdown),
            prediction,
            tuned,
            held_idle=is_held_idle(gpu),
            deep_idle_share=max(further, 0.0),
        )


def _share_strictest_measure(gpus: Collection[Tracked]) -> None:
    """Hold all of a job's GPUs to a budget of busy time if any one is, since they slow each other."""
    if len({gpu.terms.slowdown_of for gpu in gpus}) > 1:
        for gpu in gpus:
            gpu.terms = replace(gpu.terms, slowdown_of=SlowdownOf.BUSY_TIME)


def _charge(law: Law, gpu: Tracked, seen: Observation, cap_mhz: int | None, busy_share: float) -> None:
    """Enter one poll in the job's account."""
    busy_s = busy_share * seen.window_s
    # A cap that the law did not choose is the idle cap, so work under it has just woken the GPU.
    waking = cap_mhz is not None and law.cap_mhz(seen.uuid) is None and not gpu.watch.idle_s
    # Such work may have run unseen for one refresh of utilization and one poll, so charge for both.
    if waking:
        busy_s = busy_share * SLOWEST_REFRESH_S + seen.window_s
    amounts = gpu.estimator.latest if seen.work and seen.work.busy_s else Amounts()
    law.keepers[seen.uuid].account.spend(cap_mhz, Spent(seen.window_s, busy_s, amounts))
    gpu.wake_debt_s = wake_debt_s(gpu.wake_debt_s, gpu.terms, seen, waking=waking)


def _decide_job(law: Law | None, gpus: Mapping[str, Tracked], now: Instant) -> dict[str, Decision]:
    """Decide for each GPU of one job.

    `law` is None for an empty GPU, which needs none, since `_decide_alone` always leaves it uncapped.
    """
    decisions = {
        uuid: decision for uuid, gpu in gpus.items() if (decision := _decide_alone(gpu, gpus.values(), now))
    }
    # A job that has only ever been observed needs no law. One that was tuned before has keepers, which hold
    # its accounts, and so its law goes on.
    if law and (law.keepers or any(gpu.terms.mode is not Mode.OBSERVE for gpu in gpus.values())):
        tuned = {uuid: gpu for uuid, gpu in gpus.items() if uuid not in decisions}
        law.advance(tuned, {uuid: gpus[uuid] for uuid in decisions}, now)
        decisions |= {uuid: decide_adaptive(law, uuid) for uuid in tuned}
    return decisions


def _decide_alone(gpu: Tracked, peers: Iterable[Tracked], now: Instant) -> Decision | None:
    """The decision for a GPU, unless the adaptive policy is to tune it with the rest of its job."""
    terms = gpu.terms
    if now.monotonic_s - gpu.watch.latest.end_s > SILENT_S:
        return SILENT
    if terms.mode is Mode.OBSERVE:
        return _OBSERVED
    if gpu.failed:
        return FAILED
    if stopped := obstacle(terms, gpu.watch):
        return stopped
    if terms.clock_floor:  # It runs an inference server, whose latency targets decide the clock.
        return gpu.deep_idle.decide(terms, gpu.watch) or decide_served(gpu, terms.clock_floor, peers, now)
    if terms.policy is PolicyName.FIXED:
        return decide_idle(gpu, debt_s=0.0) or decide_fixed(gpu)
    return None
