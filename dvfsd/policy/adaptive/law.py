"""The control law, for the GPUs that one job has on this node.

1. Reference: lift the cap for a moment, when the job starts and in its slots. A job on one node also does so
   at once if a change in its work has cost it its references. One on several nodes begins with a longer one.
2. Probe: after a reference, try lower clocks that might fit the budget.
3. Keep the cap of least energy whose upper estimate of slowdown fits what the account allows.

The wall clock is divided into rounds, each with one slot in which all of a job's nodes can take a reference
together (`slots.py`). The account is a token bucket of delay (`account.py`). A GPU at the safe bound has the
lowest cap at which even work that follows the clock in full keeps the budget. The allowance is the slowdown
that the account lets the job aim for now: it rises with a surplus, and falls with a debt.

Every rule that only several GPUs need is in `teams/`, behind the class `Team`. For a GPU that works alone,
the team changes nothing: each window is attributable, the GPU makes the probe that it wishes for
(`probes.py`), and its own account and its own choice (`keep.py`) decide its cap.
"""

import math
from collections.abc import Mapping
from enum import Enum, auto

from dvfsd.base.instant import Instant
from dvfsd.policy.adaptive.account import UNLIMITED, Account
from dvfsd.policy.adaptive.keep import Keeper
from dvfsd.policy.adaptive.slots import RARE_ROUNDS, STEP_S, YOUNG_S, slot_at
from dvfsd.policy.adaptive.teams.team import Team, cheap_mhz
from dvfsd.policy.idle import IDLE_S
from dvfsd.policy.reasons import BoundReason
from dvfsd.policy.tracked import Tracked
from dvfsd.sampler.records import Observation

# A kept cap is reviewed after this long, times the number of rounds from one reference to the next.
REVIEW_S = 5.0
# A step may begin or end this late. A slot that is joined any later is too short to measure in.
LATE_S = 0.5
# A job whose debt has cut its allowance to this share of its budget may not probe below its cap.
PROBING_ALLOWANCE = 0.5


class Step(Enum):
    REFERENCE = auto()
    PROBE = auto()
    KEEP = auto()


class Law:
    def __init__(self, now_s: float, team: Team) -> None:
        """Start a new job with a reference, as its other nodes do."""
        self.team, self._began_s = team, now_s
        self.step = Step.REFERENCE
        self.budget = self.allowance = 0.0
        self.keepers: dict[str, Keeper] = {}
        self._since_s = -math.inf  # When the present reference or probe clock began, maybe some steps ago.
        self._until_s = now_s + STEP_S  # When the present step ends.
        self._first_due_s = math.inf  # When the first step ended, after any pauses had prolonged it.
        self._slot = 0  # The last round in which it took a reference.
        self._reference_end_s = self._until_s
        # How many changes of work each GPU had seen when that reference began.
        self._reference_changes: list[int] = []
        self._probes: Mapping[str, int] = {}  # The cap that each probed GPU has in the present step.
        self._cheap_mhz: Mapping[str, int | None] = {}  # The caps of the GPUs that are not being probed.
        self._probed: set[str] = set()  # The GPUs that have had a probe since the reference.
        self._reviewed: object = None  # The value of `_inputs` at the last review.

    def cap_mhz(self, uuid: str) -> int | None:
        if self.step is Step.PROBE:
            return self._probes.get(uuid) or self._cheap_mhz.get(uuid)
        return self.keepers[uuid].cap_mhz if self.step is Step.KEEP else None

    def bound_reason(self, uuid: str) -> BoundReason | None:
        """Why this GPU may not go below the safe bound, if it may not."""
        if self.team.latency_sensitive:
            return BoundReason.LATENCY_SENSITIVE
        if self.team.clock_adrift:
            return BoundReason.CLOCK_ADRIFT
        curve = self.team.tuned[uuid].estimator.curve
        if not curve.model.has_reference:
            return BoundReason.NO_REFERENCE
        # Work is opaque if no counter shows its progress. On a GPU that waits for another, the idle time
        # still shows whether a cap delays the job.
        return BoundReason.NO_SIGNAL if curve.is_opaque and not self.team.may_wait(uuid) else None

    def is_attributable(self, seen: Observation, seconds: float) -> bool:
        """Whether the pace of the window that just ended can be put down to its GPU's own cap."""
        in_step = self._since_s <= seen.end_s - seconds and seen.end_s <= self._until_s + LATE_S
        if seen.setting.cap_mhz is None:
            return self.step is Step.REFERENCE and self.team.joint and in_step
        return (seen.uuid in self._probes and in_step) or self.team.sets_pace(
            seen.uuid, probing=bool(self._probes)
        )

    def advance(self, tuned: Mapping[str, Tracked], untuned: Mapping[str, Tracked], now: Instant) -> None:
        """Take in the job's GPUs at this poll, and begin the next step if one is due.

        The law sets the caps of the `tuned` GPUs. The `untuned` ones only show how fast the job goes.
        """
        team, now_s = self.team, now.monotonic_s
        joined = bool(tuned.keys() - team.tuned.keys())
        team.follow(tuned, untuned, now)
        self._open_accounts()
        # In a long pause the cap is lifted before the idle cap is due, to measure the idle card. The
        # reference is joint, since the pause ends on all of the job's nodes at once.
        if team.idle_s >= IDLE_S - STEP_S:
            self._reference(now_s, joint=True)
        elif team.idle_s and self.step is Step.REFERENCE and self._reviewed is None:  # No work has come yet.
            self._reference(now_s, joint=team.joint)
        elif not tuned:
            return
        elif (into_slot_s := self._into_new_slot_s(now)) is not None:
            self._reference(now_s - into_slot_s, joint=team.shares_round(self._slot))
        elif self.step is not Step.REFERENCE and (joined or self._lost_references()):
            self._reference(now_s, joint=team.shares_extra_reference)
        elif self._review_is_due(now_s):
            self._review(now_s)

    def _open_accounts(self) -> None:
        """Open an account for each GPU that has none, or whose budget or measure of slowdown has changed."""
        tuned = self.team.tuned
        self.budget = min((UNLIMITED, *(gpu.terms.slowdown_budget for gpu in tuned.values())))
        for uuid, gpu in tuned.items():
            account = self.keepers[uuid].account if uuid in self.keepers else None
            if not account or (account.budget, account.slowdown_of) != (self.budget, gpu.terms.slowdown_of):
                self.keepers[uuid] = Keeper(Account(self.budget, gpu.estimator))

    def _into_new_slot_s(self, now: Instant) -> float | None:
        """How long ago a slot began, if one just has and the job takes a reference in it."""
        sync_key = min(gpu.terms.sync_key for gpu in self.team.tuned.values())
        number, into_slot_s = slot_at(sync_key, now.wall_s)
        if number == self._slot or not 0 <= into_slot_s < LATE_S or number % self._rounds(now.monotonic_s):
            return None
        self._slot = number
        return into_slot_s

    def _rounds(self, now_s: float) -> int:
        """The number of rounds from one reference to the next."""
        if self.budget == UNLIMITED and self.team.joint:
            return RARE_ROUNDS
        return 1 if now_s - self._began_s < YOUNG_S else self.team.mature_rounds

    def _changes(self) -> list[int]:
        return [gpu.estimator.changes for gpu in self.team.tuned.values()]

    def _lost_references(self) -> bool:
        """Whether a change in the work has cost a GPU its references, and it can have a new one at once."""
        if self.team.keeps_to_slots or self._changes() == self._reference_changes:
            return False
        return not all(gpu.estimator.model.has_reference for gpu in self.team.tuned.values())

    def _reference(self, start_s: float, *, joint: bool) -> None:
        """Begin a reference, or prolong one. It is `joint` if all of the job's nodes take it too."""
        if not (self.step is Step.REFERENCE and self.team.joint):
            self._since_s = start_s
        self.step, self.team.joint = Step.REFERENCE, joint and not self.team.clock_adrift
        self._until_s = self._reference_end_s = start_s + STEP_S
        self._reference_changes, self._probes, self._probed = self._changes(), {}, set()

    def _inputs(self) -> object:
        """The things whose change calls for a review at once."""
        return [gpu.terms for gpu in self.team.tuned.values()], self._changes(), self.team.clock_adrift

    def _review_is_due(self, now_s: float) -> bool:
        """Whether the step has run out or its inputs have changed. This also begins any new phase of work."""
        due = now_s >= self._until_s or (self.step is not Step.REFERENCE and self._inputs() != self._reviewed)
        for uuid, gpu in self.team.tuned.items():
            work = gpu.watch.latest.work
            if work and work.is_busy and self.keepers[uuid].sees_new_phase(gpu, self.allowance):
                gpu.estimator.begin_phase()
                due |= self.step is Step.KEEP
        return due

    def _review(self, now_s: float) -> None:
        """End the present step: bring the estimates and the account up to date, and choose the next step."""
        team, measured = self.team, self.step is not Step.KEEP
        self._first_due_s = min(self._first_due_s, self._until_s)
        if self._reviewed is None and now_s < (end_s := self._first_due_s + team.longer_first_s):
            self._until_s = self._reference_end_s = end_s
            return
        for gpu in team.tuned.values() if measured else ():
            gpu.estimator.refit()
        if not any(gpu.estimator.model.has_work for gpu in team.tuned.values()):
            self._reference(now_s, joint=team.shares_extra_reference)
            return
        start_s = self._next_start_s(now_s)
        team.regroup()
        if self.step is Step.REFERENCE and team.needs_more_reference():
            self._reference(start_s, joint=True)
            return
        self._keep(sticky=not measured)
        wishes = {uuid: self._wish_mhz(uuid, start_s) for uuid in team.tuned if measured and team.joint}
        before, self._probes = self._probes, team.probes_now(wishes)
        self._probed.update(self._probes)
        others = team.tuned.keys() - self._probes if self._probes else ()
        self._cheap_mhz = {uuid: cheap_mhz(team.tuned[uuid], self.keepers[uuid].cap_mhz) for uuid in others}
        self.step, self._reviewed = Step.PROBE if self._probes else Step.KEEP, self._inputs()
        # If a probe goes on at the same clock, the window that lies across the two steps counts too.
        if not self._probes or self._probes != before:
            self._since_s = start_s
        self._until_s = start_s + (STEP_S if self._probes else REVIEW_S * self._rounds(now_s))

    def _next_start_s(self, now_s: float) -> float:
        """When the step that is now being chosen begins.

        Steps follow on exactly, so that the job's nodes stay together from one probe to the next. So if such
        a job's probe is reviewed early, that same step is chosen again.
        """
        if self.team.keeps_to_slots and self.step is Step.PROBE and now_s < self._until_s:
            return self._until_s - STEP_S
        return max(min(self._until_s, now_s), now_s - LATE_S)

    def _keep(self, *, sticky: bool) -> None:
        """Review the accounts, and choose the cap that each GPU keeps.

        With `sticky`, a GPU stays at its present cap if that is good enough.
        """
        team, keepers = self.team, self.keepers
        # Every account is reviewed, so that its work is charged by the model of its own time.
        allowances = {
            uuid: keepers[uuid].account.allowance(
                gpu.estimator, team.horizon_s, team.charges(gpu), self._headroom(uuid)
            )
            for uuid, gpu in team.tuned.items()
        }
        self.allowance, choices = team.allowance(allowances), {}
        kept_mhz = {uuid: keepers[uuid].cap_mhz for uuid in team.tuned}
        for uuid, gpu in team.tuned.items():
            allowance, sunk = team.held_to(uuid, kept_mhz, self.allowance, self.budget)
            bounded = bool(self.bound_reason(uuid))
            choices[uuid] = keepers[uuid].choice_mhz(gpu, allowance, sunk, bounded=bounded, sticky=sticky)
        for uuid, cap_mhz in team.shared_caps(choices, self.allowance).items():
            keepers[uuid].cap_mhz = cap_mhz

    def _headroom(self, uuid: str) -> float:
        """A GPU at the safe bound has none, since it makes no probes."""
        return 0.0 if self.bound_reason(uuid) else self.team.headroom(self.team.tuned[uuid], self.budget)

    def _wish_mhz(self, uuid: str, start_s: float) -> int | None:
        """The cap that this GPU would like to probe in the step that starts now."""
        gpu, kept_mhz = self.team.tuned[uuid], self.keepers[uuid].cap_mhz
        # A GPU that idles while its peers work would keep them waiting for a probe that shows nothing.
        if self.bound_reason(uuid) or gpu.watch.idle_s > self.team.idle_s + STEP_S:
            return None
        step = round((start_s - self._reference_end_s) / STEP_S)
        mhz = self.team.probe_mhz(uuid, self.budget, kept_mhz, step, has_probed=uuid in self._probed)
        affordable = self.allowance > PROBING_ALLOWANCE * self.budget or (mhz or 0) >= (kept_mhz or math.inf)
        return mhz if affordable else None
