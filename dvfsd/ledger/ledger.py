"""Sums of energy, baseline and delay by GPU, class and job. No I/O and no clock of its own."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from itertools import takewhile
from operator import add

from msgspec import Struct
from msgspec.structs import astuple

from dvfsd.records import (
    FULL_SPEED,
    BaselineSource,
    Card,
    Decision,
    Effect,
    Job,
    JobSnapshot,
    Lever,
    Mode,
    Observation,
    Prediction,
    Setting,
    Terms,
    Totals,
    WorkClass,
)

HOUR_S = 3600
# An epilog asks within seconds of a job's end, and no node finishes this many jobs in that time.
MAX_JOBS = 4096
# A job stays listed for two slow scrapes after its end, so that its last joules are collected.
JOB_LINGER_S = 120.0
# A node makes some dozens of entries between drains. This bounds a ledger that nobody drains.
MAX_PENDING = 4096

# The fields of Totals, in their order. Tuples add several times faster than records do.
_Sums = tuple[float, ...]
_NOTHING: _Sums = (0.0,) * len(Totals.__struct_fields__)
_NO_EFFECT = Effect()
_NO_PREDICTION = Prediction(0.0, 0.0, 0.0, has_signal=True)
_NOT_APPLIED = Decision(FULL_SPEED, "The setting that was chosen was not in force yet.", cause="pending")


class Entry(Struct, frozen=True):
    """A part of one GPU's hour in which nothing that history tells apart changed."""

    hour_wall_s: int
    card: Card
    work_class: WorkClass
    job: Job | None  # None: no process, or one that could not be told.
    setting: Setting
    cause: str
    reason: str  # One of the sentences given for this cause.
    source: BaselineSource
    host_w: float
    slowdown_budget: float
    totals: Totals
    job_labels: Mapping[str, str] = {}


class _Stretch(Struct):
    """Consecutive windows of one GPU that are booked alike, and so need be booked only once."""

    key: tuple[object, ...]
    hour_wall_s: int
    observation: Observation
    terms: Terms
    in_force: Decision
    source: BaselineSource
    sums: _Sums = _NOTHING
    end_s: float = 0.0


class _JobAccount(Struct):
    job: Job
    uuids: tuple[str, ...] = ()
    sums: _Sums = _NOTHING
    slowdown_budget: float = 0.0
    seen_s: float = 0.0


class Ledger:
    """The running account of a node. A GPU's sums only ever grow."""

    def __init__(self) -> None:
        self._open: dict[str, _Stretch] = {}
        self._in_force: dict[str, Decision] = {}
        self._classes: defaultdict[str, dict[WorkClass, _Sums]] = defaultdict(dict)
        self._jobs: OrderedDict[str, _JobAccount] = OrderedDict()  # The most recently seen is last.
        self._pending: OrderedDict[tuple[object, ...], tuple[_Stretch, Job | None, _Sums]] = OrderedDict()
        self._now_s = -math.inf

    def add(self, observation: Observation, decision: Decision, terms: Terms, wall_s: float) -> None:
        """Book one window, with the decision that was made on seeing it."""
        if not observation.end_s > observation.start_s:
            return
        uuid = observation.uuid
        in_force = self._decision_behind(observation, decision)
        hour_wall_s = int(wall_s // HOUR_S) * HOUR_S
        source = decision.effect.source
        key = (
            uuid,
            hour_wall_s,
            observation.work_class,
            observation.jobs,
            observation.setting,
            in_force.cause,
            source,
            terms.host_w,
            terms.slowdown_budget,
        )
        stretch = self._open.get(uuid)
        if stretch is None or stretch.key != key:
            if stretch is not None:
                self._book(stretch)
            stretch = self._open[uuid] = _Stretch(key, hour_wall_s, observation, terms, in_force, source)
        stretch.sums = _plus(stretch.sums, _window_sums(observation, decision, terms))
        stretch.end_s = observation.end_s

    def totals(self, uuid: str) -> Totals:
        self._book_open()
        return Totals(*map(math.fsum, zip(*self._classes[uuid].values(), strict=True)))

    def class_totals(self, uuid: str) -> dict[WorkClass, Totals]:
        self._book_open()
        return {work_class: Totals(*sums) for work_class, sums in self._classes[uuid].items()}

    def job(self, job_id: str) -> JobSnapshot | None:
        """A job that runs, or is among the last MAX_JOBS that did."""
        self._book_open()
        account = self._jobs.get(job_id)
        return _snapshot(account) if account else None

    def forget_job(self, job_id: str) -> None:
        """Start a job's account afresh, as when it is requeued under its old id. History keeps both runs."""
        self._book_open()
        self._jobs.pop(job_id, None)

    def recent_jobs(self) -> tuple[JobSnapshot, ...]:
        self._book_open()
        oldest_s = self._now_s - JOB_LINGER_S
        recent = takewhile(lambda account: account.seen_s >= oldest_s, reversed(self._jobs.values()))
        return tuple(map(_snapshot, recent))

    def drain(self) -> list[Entry]:
        """Hand over what was booked since the last call."""
        self._book_open()
        entries = [_entry(*pending) for pending in self._pending.values()]
        self._pending.clear()
        return entries

    def _decision_behind(self, observation: Observation, decision: Decision) -> Decision:
        """A decision that changes the setting explains the next window, not the one that it saw."""
        if decision.setting == observation.setting:
            self._in_force[observation.uuid] = decision
            return decision
        earlier = self._in_force.get(observation.uuid)
        return earlier if earlier and earlier.setting == observation.setting else _NOT_APPLIED

    def _book_open(self) -> None:
        for stretch in self._open.values():
            self._book(stretch)
        self._open.clear()

    def _book(self, stretch: _Stretch) -> None:
        observation = stretch.observation
        self._now_s = max(self._now_s, stretch.end_s)
        classes = self._classes[observation.uuid]
        classes[observation.work_class] = _plus(classes.get(observation.work_class, _NOTHING), stretch.sums)

        # NVML does not say which process drew the power, so jobs that share a GPU get equal parts.
        jobs: set[Job | None] = set(observation.jobs or ()) or {None}
        part = tuple(value / len(jobs) for value in stretch.sums)
        for job in jobs:
            self._hold_for_history(stretch, job, part)
            if job is not None:
                self._charge(job, stretch, part)

    def _hold_for_history(self, stretch: _Stretch, job: Job | None, part: _Sums) -> None:
        key = (stretch.key, job)
        earlier = self._pending.get(key)
        self._pending[key] = (stretch, job, _plus(earlier[2], part) if earlier else part)
        if len(self._pending) > MAX_PENDING:
            self._pending.popitem(last=False)

    def _charge(self, job: Job, stretch: _Stretch, part: _Sums) -> None:
        account = self._jobs.setdefault(job.id, _JobAccount(job))
        self._jobs.move_to_end(job.id)
        if stretch.observation.uuid not in account.uuids:
            account.uuids += (stretch.observation.uuid,)
        account.sums = _plus(account.sums, part)
        account.slowdown_budget = stretch.terms.slowdown_budget
        account.seen_s = self._now_s
        if len(self._jobs) > MAX_JOBS:
            self._jobs.popitem(last=False)


def _window_sums(observation: Observation, decision: Decision, terms: Terms) -> _Sums:
    """One window's contribution. An estimate that makes no sense claims nothing."""
    seconds = observation.end_s - observation.start_s
    busy_s = seconds * _share(observation.busy_share or 0.0)
    energy_j = _positive(observation.energy_j or 0.0)
    capped = observation.setting != FULL_SPEED
    # One decision may answer several windows, and its effect is that on the latest.
    effect = decision.effect if capped else _NO_EFFECT
    slowdown = _positive(effect.slowdown)
    delay_s = busy_s * slowdown / (1 + slowdown)
    tuned = capped or (decision.prediction is None and _free_to_tune(observation, terms))
    observed = decision.prediction is not None and not tuned
    prediction = decision.prediction if observed and decision.prediction else _NO_PREDICTION
    totals = Totals(
        seconds=seconds,
        busy_s=busy_s,
        delay_s=delay_s,
        capped_s=seconds if capped else 0.0,
        energy_j=energy_j,
        baseline_j=energy_j / (_positive(effect.energy_ratio) or 1.0),
        observed_j=energy_j if observed else 0.0,
        observed_busy_s=busy_s if observed else 0.0,
        predicted_low_j=energy_j * _share(prediction.low_share),
        predicted_likely_j=energy_j * _share(prediction.likely_share),
        predicted_high_j=energy_j * _share(prediction.high_share),
        no_signal_s=0.0 if prediction.has_signal else busy_s,
        tuned_j=energy_j if tuned else 0.0,
        tuned_busy_s=busy_s if tuned else 0.0,
        control_s=seconds if terms.mode is Mode.CONTROL else 0.0,
        host_delay_j=terms.host_w * delay_s,
    )
    return astuple(totals)


def _free_to_tune(observation: Observation, terms: Terms) -> bool:
    """References, and work that is best left at full speed, are part of what tuning costs and saves."""
    spared = observation.graphics and not terms.tune_graphics
    return terms.mode is Mode.CONTROL and terms.lever is not Lever.NONE and not (terms.hold or spared)


def _positive(value: float) -> float:
    return value if 0 < value < math.inf else 0.0


def _share(value: float) -> float:
    return min(value, 1.0) if value > 0 else 0.0


def _plus(sums: Iterable[float], more: Iterable[float]) -> _Sums:
    return tuple(map(add, sums, more))


def _snapshot(account: _JobAccount) -> JobSnapshot:
    return JobSnapshot(account.job, account.uuids, Totals(*account.sums), account.slowdown_budget)


def _entry(stretch: _Stretch, job: Job | None, sums: _Sums) -> Entry:
    return Entry(
        hour_wall_s=stretch.hour_wall_s,
        card=stretch.terms.card,
        work_class=stretch.observation.work_class,
        job=job,
        setting=stretch.observation.setting,
        cause=stretch.in_force.cause,
        reason=stretch.in_force.reason,
        source=stretch.source,
        host_w=stretch.terms.host_w,
        slowdown_budget=stretch.terms.slowdown_budget,
        totals=Totals(*sums),
        job_labels=stretch.terms.job_labels.get(job.id, {}) if job else {},
    )
