"""Sums of energy, baseline and delay by GPU, class and job. No I/O and no clock of its own.

The baseline is the energy that the same work would have used with no cap. A window here is the time between
two polls of one GPU.

Delay is the time that caps added, and a class is a kind of work, such as compute or memory. The terms are the
settings in force for a GPU. To book a window is to add it to its GPU's sums, and to charge it is to add it to
its jobs' sums and queue it for the history file.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from itertools import takewhile
from operator import add

from msgspec import Struct
from msgspec.structs import astuple, replace

from dvfsd.config.records import SlowdownOf, WorkClass
from dvfsd.estimate.records import BaselineSource
from dvfsd.gpu.records import FULL_SPEED
from dvfsd.jobs.records import Job
from dvfsd.ledger.entries import Backlog, Entry
from dvfsd.ledger.records import Answers, HistoryLosses, JobSnapshot, Totals, joined
from dvfsd.ledger.window import RunTime, positive, window_totals
from dvfsd.policy.records import Decision, Estimate, Terms
from dvfsd.sampler.records import Gap, Observation

HOUR_S = 3600
# A job stays listed for two slow scrapes after its end, so that its last joules are collected.
JOB_LINGER_S = 120.0
MAX_JOBS = 4096  # Jobs that are no longer listed are forgotten when there are more than this in all.
ROUNDING_S = 1e-6  # Two windows that are this close together have no gap between them.

# The fields of Totals, in their order. Tuples add several times faster than records do.
_Sums = tuple[float, ...]
_NOTHING: _Sums = (0.0,) * len(Totals.__struct_fields__)
_NO_SERVERS: Mapping[str, Answers] = {}
_NOT_SEEN = Decision(FULL_SPEED, "There were no readings.", cause="gap")


class _Segment(Struct):
    """Consecutive windows of one GPU that are booked alike, and so need be booked only once."""

    key: tuple[object, ...]
    hour_wall_s: int
    source: BaselineSource
    sums: _Sums
    # The fields below describe the segment's latest window.
    observation: Observation
    terms: Terms
    in_force: Decision
    servers: Mapping[str, Answers] = {}  # Unlike those three, this is a sum over its windows.

    @property
    def awaits_use(self) -> bool:
        """Whether jobs share it, and the driver has yet to say which of them did its work."""
        return self.observation.awaits_use and len(self.observation.jobs or ()) > 1


class _JobAccount(Struct, frozen=True):
    job: Job
    # Each GPU's sums are kept apart, since adding them in another order could make a counter fall by a
    # rounding error.
    sums_by_gpu: dict[str, _Sums]
    slowdown_budget: float
    slowdown_of: SlowdownOf
    seen_s: float


class Ledger:
    """The running account of a node. A GPU's sums only ever grow.

    A reader gets what is booked plus each GPU's open segment, and changes nothing. Jobs that share a GPU are
    charged up to two seconds late, once the driver has said who did the work.
    """

    def __init__(self) -> None:
        self._open: dict[str, _Segment] = {}
        # These segments are booked to their GPU, but not yet to its jobs.
        self._unsplit: defaultdict[str, list[_Segment]] = defaultdict(list)
        self._use: dict[str, Mapping[Job, float]] = {}  # Each GPU's latest reading of its jobs' use.
        self._end_s: dict[str, float] = {}  # The end of each GPU's latest observation.
        self._run_times: defaultdict[str, RunTime] = defaultdict(RunTime)
        self._classes: defaultdict[str, dict[WorkClass, _Sums]] = defaultdict(dict)
        self._jobs: OrderedDict[str, _JobAccount] = OrderedDict()  # The most recently seen is last.
        self._backlog = Backlog()
        self._booked_until_s = -math.inf

    @property
    def losses(self) -> HistoryLosses:
        return self._backlog.losses

    def add(
        self,
        observation: Observation,
        estimate: Estimate,
        in_force: Decision,
        terms: Terms,
        wall_s: float,
        servers: Mapping[str, Answers] = _NO_SERVERS,
    ) -> None:
        """Book one window. The decision that was in force gives it only its cause and reason.

        `servers` has every server on the GPU, with those of its answers that have not been booked yet.
        """
        uuid, start_s = observation.uuid, observation.start_s
        hour_wall_s = int(wall_s // HOUR_S) * HOUR_S
        unseen_s = start_s - self._end_s.get(uuid, start_s)
        self._end_s[uuid] = observation.end_s
        if unseen_s > ROUNDING_S or observation.gap is not None:
            self._book(_gap_before(observation, unseen_s, terms, hour_wall_s))
        if not observation.end_s > start_s:
            return
        source = estimate.effect.source
        key = (
            hour_wall_s,
            observation.work_class,
            observation.jobs,
            observation.awaits_use,
            terms.job_runs,
            observation.setting,
            in_force.cause,
            source,
            terms.host_w,
            terms.slowdown_budget,
            terms.slowdown_of,
            tuple(servers),
            _keeps_pace(terms),
        )
        sums = astuple(window_totals(observation, estimate, terms, self._run_times[uuid]))
        if (segment := self._open.get(uuid)) is not None:
            if segment.key == key:
                sums, servers = _plus(segment.sums, sums), joined(segment.servers, servers)
            else:
                self._book(segment)
        self._open[uuid] = _Segment(key, hour_wall_s, source, sums, observation, terms, in_force, servers)
        if observation.use_by_job is not None:
            self._use[uuid] = observation.use_by_job
            self._settle(uuid)

    def totals(self, uuid: str) -> Totals:
        return _total(self._class_sums(uuid).values())

    def class_totals(self, uuid: str) -> dict[WorkClass, Totals]:
        return {work_class: Totals(*sums) for work_class, sums in self._class_sums(uuid).items()}

    def job(self, job_id: str) -> JobSnapshot | None:
        """A job that runs, or is among the last MAX_JOBS that did."""
        account = self._open_accounts().get(job_id) or self._jobs.get(job_id)
        return _snapshot(account) if account else None

    def recent_jobs(self) -> tuple[JobSnapshot, ...]:
        oldest_s = max(self._end_s.values(), default=0.0) - JOB_LINGER_S
        booked = takewhile(lambda account: account.seen_s >= oldest_s, reversed(self._jobs.values()))
        accounts = {account.job.id: account for account in booked} | self._open_accounts()
        return tuple(_snapshot(account) for account in accounts.values() if account.seen_s >= oldest_s)

    def forget_job(self, job_id: str) -> None:
        """Start a job's account afresh, since another run has taken its id. History keeps each run apart."""
        self.settle()
        self._jobs.pop(job_id, None)

    def drain(self) -> list[Entry]:
        """Hand over what was added since the last call."""
        self.settle()
        return self._backlog.take()

    def settle(self) -> None:
        """Book everything now. Shared work that the driver has yet to tell of is split as the last was."""
        for uuid in self._end_s:
            self._settle(uuid)

    def _class_sums(self, uuid: str) -> dict[WorkClass, _Sums]:
        classes = dict(self._classes.get(uuid, {}))
        if (segment := self._open.get(uuid)) is not None:
            _add_to_class(classes, segment)
        return classes

    def _open_accounts(self) -> dict[str, _JobAccount]:
        """The accounts of the jobs in the open segments, as they would be if those were booked."""
        accounts: dict[str, _JobAccount] = {}
        for segment in self._open.values():
            for job, part in () if segment.awaits_use else _split(segment, {}):
                earlier = accounts.get(job.id) or self._jobs.get(job.id)
                accounts[job.id] = _charged(earlier, job, segment, part, segment.observation.end_s)
        return accounts

    def _settle(self, uuid: str) -> None:
        if (segment := self._open.pop(uuid, None)) is not None:
            self._book(segment)
        for segment in self._unsplit.pop(uuid, ()):
            self._charge(segment, self._use.get(uuid, {}))

    def _book(self, segment: _Segment) -> None:
        uuid = segment.observation.uuid
        _add_to_class(self._classes[uuid], segment)
        if segment.awaits_use:
            self._unsplit[uuid].append(segment)
        else:
            self._charge(segment, {})

    def _charge(self, segment: _Segment, use_by_job: Mapping[Job, float]) -> None:
        now_s = self._booked_until_s = max(self._booked_until_s, segment.observation.end_s)
        parts = _split(segment, use_by_job)
        entries = [_entry(segment, job, Totals(*part)) for job, part in parts]
        first, *others = entries or [_entry(segment, None, Totals(*segment.sums))]
        # The servers' counts go with only one of the entries, so that they are not counted once for each job.
        self._backlog.add([replace(first, servers=segment.servers), *others])
        for job, part in parts:
            self._jobs[job.id] = _charged(self._jobs.pop(job.id, None), job, segment, part, now_s)
        while len(self._jobs) > MAX_JOBS and next(iter(self._jobs.values())).seen_s < now_s - JOB_LINGER_S:
            self._jobs.popitem(last=False)


def _gap_before(observation: Observation, unseen_s: float, terms: Terms, hour_wall_s: int) -> _Segment:
    """The segment for the time with no readings before this observation.

    Nothing is known of a gap but its length, and the energy that the card's counter may show for it. That
    energy is its own baseline, as in a reference with no cap, so a gap claims no saving.
    """
    gap = observation.gap or Gap(unseen_s, 0.0)
    energy_j = positive(gap.energy_j)
    sums = astuple(Totals(gap_s=max(gap.seconds, unseen_s), energy_j=energy_j, baseline_j=energy_j))
    unseen = replace(observation, setting=FULL_SPEED, work_class=WorkClass.UNKNOWN, jobs=None)
    return _Segment((), hour_wall_s, BaselineSource.REFERENCE, sums, unseen, terms, _NOT_SEEN)


def _plus(sums: Iterable[float], more: Iterable[float]) -> _Sums:
    return tuple(map(add, sums, more))


def _total(parts: Iterable[_Sums]) -> Totals:
    return Totals(*map(math.fsum, zip(*parts, strict=True)))


def _add_to_class(classes: dict[WorkClass, _Sums], segment: _Segment) -> None:
    work_class = segment.observation.work_class
    classes[work_class] = _plus(classes.get(work_class, _NOTHING), segment.sums)


def _split(segment: _Segment, use_by_job: Mapping[Job, float]) -> list[tuple[Job, _Sums]]:
    """Jobs that share a GPU get parts in proportion to their use, or equal parts if none has any."""
    weights = {job: use_by_job.get(job, 0.0) for job in segment.observation.jobs or ()}
    if len(weights) < 2:
        return [(job, segment.sums) for job in weights]
    if not any(weights.values()):
        weights = dict.fromkeys(weights, 1.0)
    whole = sum(weights.values())
    return [(job, tuple(value * weight / whole for value in segment.sums)) for job, weight in weights.items()]


def _charged(
    account: _JobAccount | None, job: Job, segment: _Segment, part: _Sums, seen_s: float
) -> _JobAccount:
    uuid, terms = segment.observation.uuid, segment.terms
    account = account or _JobAccount(job, {}, terms.slowdown_budget, terms.slowdown_of, seen_s)
    sums_by_gpu = account.sums_by_gpu | {uuid: _plus(account.sums_by_gpu.get(uuid, _NOTHING), part)}
    return _JobAccount(
        job, sums_by_gpu, terms.slowdown_budget, terms.slowdown_of, max(account.seen_s, seen_s)
    )


def _snapshot(account: _JobAccount) -> JobSnapshot:
    sums_by_gpu = account.sums_by_gpu
    return JobSnapshot(
        account.job,
        tuple(sums_by_gpu),
        _total(sums_by_gpu.values()),
        account.slowdown_budget,
        account.slowdown_of,
    )


def _entry(segment: _Segment, job: Job | None, totals: Totals) -> Entry:
    return Entry(
        hour_wall_s=segment.hour_wall_s,
        card=segment.terms.card,
        work_class=segment.observation.work_class,
        job=job,
        setting=segment.observation.setting,
        cause=segment.in_force.cause,
        reason=segment.in_force.reason,
        source=segment.source,
        host_w=segment.terms.host_w,
        slowdown_budget=segment.terms.slowdown_budget,
        totals=totals,
        job_labels=segment.terms.job_labels.get(job.id, {}) if job else {},
        run=segment.terms.job_runs.get(job.id) if job else None,
        servers=dict.fromkeys(segment.servers, Answers()),  # Only one of a segment's entries has the answers.
        keeps_pace=_keeps_pace(segment.terms),
    )


def _keeps_pace(terms: Terms) -> bool:
    """Whether the GPU serves requests that come whatever its speed, so that delay lengthens no run."""
    return terms.serving is not None and terms.serving.traffic.keeps_pace
