"""One job's GPUs on this node. They wait for each other, so the slowest sets the pace.

A GPU that is slowed by another's cap would take that slowdown for its own. So a window is *attributable*, and
teaches the model, only if no other cap can be to blame: in a reference that all GPUs share, in the GPU's own
probe, or while it has the largest share of a job that is on this node alone.

A reference is a moment with no cap, and a probe is a moment at a trial clock. A GPU's share is how much of
the job's work it does, and GPUs of one model with equal shares form a group. A tuned GPU is one whose cap
dvfsd sets, and an untuned one is only watched.

The wall clock is divided into rounds. Each has one slot, in which all of a job's nodes can take a reference.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial

from dvfsd.base.instant import Instant
from dvfsd.estimate.slack import Slack
from dvfsd.gpu.records import Card
from dvfsd.policy.adaptive.account import HORIZON_S, Charges, charges_on_one_node
from dvfsd.policy.adaptive.probes import next_probe_mhz
from dvfsd.policy.adaptive.slots import MATURE_ROUNDS, STEP_S
from dvfsd.policy.adaptive.teams import nodes
from dvfsd.policy.adaptive.teams.blame import unexplained_slowdown
from dvfsd.policy.adaptive.teams.loads import LOAD_TOLERANCE, Loads
from dvfsd.policy.adaptive.teams.slack import forget_waits, note_slack, slack_probe_mhz
from dvfsd.policy.choose import Feasible, choose, likely_slowdown, lower_slowdown
from dvfsd.policy.tracked import Tracked
from dvfsd.sampler.records import WorkDone

# While another GPU is probed, a GPU keeps a cap that costs less than this share of the budget.
CHEAP = 0.4
# GPUs with unequal shares are charged this share of the budget for the delay that they cause each other while
# their caps change, when no window measures it.
UNSEEN_DELAY = 0.04
# A job whose GPUs seem to have unequal shares begins with this many windows of reference, since their waits
# average out only over many seconds. It takes twice as many if that leaves the difference unclear.
UNEQUAL_WINDOWS = 8


class Team:
    """The GPUs that one job has on this node."""

    def __init__(self, gpus: Iterable[Tracked]) -> None:
        self.tuned: Mapping[str, Tracked] = {}
        self.untuned: Mapping[str, Tracked] = {}
        self._saw_start = all(gpu.watch.sees_starts for gpu in gpus)
        # This says whether the job's other nodes shared its latest reference. They share the one at the job's
        # start and those in slots. A job that began before the daemon did may still be capped on them.
        self.joint = self._saw_start
        self.spans_nodes = self.clock_adrift = self.latency_sensitive = False
        self.idle_s = 0.0  # For how long all of its GPUs have been idle.
        self._loads = Loads()
        self._in_doubt = False  # Their shares seem unequal, but have not been watched for long enough.
        self._groups: list[list[str]] = []  # The UUIDs in each group, with the largest share first.

    @property
    def horizon_s(self) -> float:
        return nodes.HORIZON_S if self.spans_nodes else HORIZON_S

    @property
    def mature_rounds(self) -> int:
        """The rounds between an older job's references. One on several nodes learns only after each."""
        return 1 if self.spans_nodes else MATURE_ROUNDS

    @property
    def longer_first_s(self) -> float:
        """How much longer than a step the first reference lasts.

        A daemon that missed the job's start waits too, since a cap would slow the other nodes' reference. But
        if it meets a slot, it ends that with them.
        """
        waits = self.spans_nodes and (self._saw_start or not self.joint)
        return nodes.FIRST_REFERENCE_S - STEP_S if waits else 0.0

    @property
    def keeps_to_slots(self) -> bool:
        """Whether a reference must wait for its slot, since other nodes would not share one sooner."""
        return self.spans_nodes

    @property
    def shares_extra_reference(self) -> bool:
        """Whether all of the job's GPUs would share a reference that began outside a slot."""
        return self.joint and not self.keeps_to_slots

    def follow(self, tuned: Mapping[str, Tracked], untuned: Mapping[str, Tracked], now: Instant) -> None:
        self.tuned, self.untuned = tuned, untuned
        self.spans_nodes = any(gpu.terms.spans_nodes for gpu in tuned.values())
        self.latency_sensitive = any(gpu.terms.latency_sensitive for gpu in tuned.values())
        self.clock_adrift = self.spans_nodes and not now.wall_synchronised
        self.joint &= not self.clock_adrift
        if len(tuned) + len(untuned) > 1:
            self._loads.note(tuned, untuned)
        watches = (gpu.watch for gpu in (*tuned.values(), *untuned.values()))
        # A GPU with no process is left out, so that only the others say how long the job has been idle.
        self.idle_s = min(math.inf if watch.latest.jobs == () else watch.idle_s for watch in watches)

    def shares_round(self, number: int) -> bool:
        """Whether any other nodes of the job are sure to take a reference in this round.

        A job that is known to span nodes skips no round for its age. Any other may still have nodes that
        are not known here. If it ran before the daemon did, it may be old enough for them to skip rounds.
        """
        return self._saw_start or self.spans_nodes or number % MATURE_ROUNDS == 0

    def regroup(self) -> None:
        """Sort the GPUs into groups by their shares, and tell each GPU's estimator what that means for it."""
        loads, were_equal = self._loads, all(map(self.is_among_equals, self.tuned))
        busiest = max((*self.tuned, *self.untuned), key=loads.of)
        seem_below = [uuid for uuid in self.tuned if loads.seems_below(uuid, busiest)]
        is_clear = all(loads.is_below(uuid, busiest) for uuid in seem_below)
        is_early = 0 < loads.windows < UNEQUAL_WINDOWS * (1 if is_clear else 2)
        self._in_doubt = is_early and any((*seem_below, *map(self.may_wait, self.tuned)))
        grouped = {uuid for group in self._groups for uuid in group}
        if loads.windows >= UNEQUAL_WINDOWS or grouped != self.tuned.keys():
            self._form_groups()
        # The shares have turned out to be equal, so what was measured as waiting for a peer was chance.
        if len(self.tuned) > 1 and not were_equal and all(map(self.is_among_equals, self.tuned)):
            for gpu in self.tuned.values():
                forget_waits(gpu.estimator)

    def _form_groups(self) -> None:
        loads = self._loads
        self._groups = []
        for uuid in sorted(self.tuned, key=loads.of, reverse=True):
            # A GPU leaves the first group, which sets the pace, only if its share is clearly smaller, since
            # leaving loosens its safeguards. To leave any other group, it need only seem smaller.
            fits = (
                group
                for group in self._groups
                if self._is_like(uuid, group[0])
                and (group is self._groups[0] or not loads.seems_below(uuid, group[0]))
            )
            if group := next(fits, None):
                group.append(uuid)
            else:
                self._groups.append([uuid])
        for uuid, gpu in self.tuned.items():
            note_slack(gpu.estimator, Slack(self._load_ratio(uuid), self.may_wait(uuid)))

    def _load_ratio(self, uuid: str) -> float:
        """The time that a GPU's work takes over that of the GPU which it waits for, or 1 if there is none."""
        loads, first = self._loads, self._groups[0][0]
        if uuid not in self._groups[0]:
            return loads.of(uuid) / loads.of(first) if self._is_same_model(uuid, first) else 1.0
        untuned = self._untuned_pace_setter(uuid)
        return loads.duty_ratio(uuid, untuned.uuid) if untuned else 1.0

    def _is_like(self, uuid: str, busier: str) -> bool:
        return self._is_same_model(uuid, busier) and not self._loads.is_below(uuid, busier)

    def _is_same_model(self, uuid: str, other: str) -> bool:
        other_gpu = self.tuned.get(other) or self.untuned[other]
        return self.tuned[uuid].terms.card.name == other_gpu.terms.card.name

    def may_wait(self, uuid: str) -> bool:
        """Whether some other GPU seems to have more to do."""
        smaller = bool(self._groups) and uuid not in self._groups[0]
        return smaller or self._untuned_pace_setter(uuid) is not None

    def is_among_equals(self, uuid: str) -> bool:
        """Whether all of the job's GPUs here are known to have as much to do as this one."""
        return len(self._groups) == 1 and uuid in self.tuned and not (self._in_doubt or self.may_wait(uuid))

    def _untuned_pace_setter(self, uuid: str) -> Card | None:
        """An untuned GPU of the job that has work, and is of another model or has more than this one."""
        working = (other for other in self.untuned if self._loads.of(other))
        return next(
            (self.untuned[each].terms.card for each in working if not self._is_like(uuid, each)), None
        )

    def sets_pace(self, uuid: str, *, probing: bool) -> bool:
        """Whether this GPU sets the job's pace. While another group is probed, that group may set it."""
        if self.spans_nodes or not self._groups:
            return False
        return uuid in self._groups[0] and (len(self._groups) == 1 or not probing)

    def needs_more_reference(self) -> bool:
        """Whether unequal shares need a longer reference, and can have one."""
        return self._in_doubt and self.shares_extra_reference

    def shared_caps(self, choices_mhz: Mapping[str, int | None], allowance: float) -> dict[str, int | None]:
        """Give every GPU in a group the median of their choices, since the lowest cap would set its pace.

        If that would clearly slow one of them by more than the allowance, that one's choice holds instead.
        """
        shared: dict[str, int | None] = {}
        for group in self._groups:
            ranked = sorted(group, key=lambda uuid: choices_mhz[uuid] or math.inf)[len(group) // 2 :]
            median_mhz = choices_mhz[ranked[0]]
            hurt = [
                u for u in ranked if lower_slowdown(self.tuned[u].estimator.curve, median_mhz) > allowance
            ]
            shared |= dict.fromkeys(group, choices_mhz[hurt[-1]] if hurt else median_mhz)
        return shared

    def probe_mhz(
        self, uuid: str, budget: float, kept_mhz: int | None, step: int, *, has_probed: bool
    ) -> int | None:
        """The clock that a GPU should probe next. `step` counts the steps since the reference."""
        gpu = self.tuned[uuid]
        if self.spans_nodes:
            return nodes.common_probe_mhz(gpu, budget, kept_mhz, step)
        if not self.may_wait(uuid):
            return next_probe_mhz(gpu, budget, kept_mhz, has_probed)
        # A GPU that waits for another starts at the highest probe clock. That costs nothing, and gives it a
        # measured cap to keep while others probe.
        below_mhz = kept_mhz if gpu.estimator.model.measured_mhz else None
        return next_probe_mhz(gpu, budget, below_mhz, has_probed) or slack_probe_mhz(gpu, budget, kept_mhz)

    def is_held_back(self, work: WorkDone, cap_mhz: int | None, *, attributable: bool) -> bool:
        """Whether an uncapped GPU may have waited for capped nodes, and so drawn less than its baseline."""
        return self.spans_nodes and work.is_busy and not (attributable or cap_mhz)

    def probes_now(self, wishes_mhz: Mapping[str, int | None]) -> dict[str, int]:
        """Of the probes that the GPUs wish for, those to make in this step.

        A group probes together. So do all whose share is so small that the probe should cost nothing. The
        others take turns, the smallest share first.
        """
        wanted = []
        for group in self._groups:
            wishes = [mhz for uuid in group if (mhz := wishes_mhz.get(uuid))]
            if len(wishes) == len(group):
                wanted.append(dict.fromkeys(group, max(wishes)))
        if len(wanted) < 2:
            return wanted[0] if wanted else {}
        most_load = self._loads.of(self._groups[0][0]) * (1 + LOAD_TOLERANCE / 2)

        # Just after the work has changed no load is known, and all read 0. No probe is then free.
        def is_free(uuid: str, cap_mhz: int) -> bool:
            return self._loads.of(uuid) * (1 + self.tuned[uuid].estimator.model.stretch(cap_mhz)) < most_load

        free = [probes for probes in wanted if all(map(is_free, probes, probes.values()))]
        return {uuid: mhz for probes in free or wanted[-1:] for uuid, mhz in probes.items()}

    def allowance(self, allowances: Mapping[str, float]) -> float:
        """The GPUs with the most to do measure the job's delay best, so their accounts decide."""
        return min(allowances[uuid] for uuid in self._groups[0])

    def charges(self, gpu: Tracked) -> Charges:
        """How a GPU's account is charged. The job pays for its delay, whichever of its GPUs caused it."""
        budget, is_unequal = min(gpu.terms.slowdown_budget, 1.0), len(self._groups) > 1
        by_others = unexplained_slowdown(gpu.estimator.model) if is_unequal or self.spans_nodes else 0.0
        by_others += UNSEEN_DELAY * budget if is_unequal else 0.0
        return partial(nodes.charges if self.spans_nodes else charges_on_one_node, by_others)

    def headroom(self, gpu: Tracked, budget: float) -> float:
        """How far a kept cap may pass the budget with no surplus. On one node, a surplus is soon spent."""
        return nodes.headroom(gpu, budget) if self.spans_nodes else 0.0

    def held_to(
        self, uuid: str, kept_mhz: Mapping[str, int | None], allowance: float, budget: float
    ) -> tuple[float, float]:
        """One GPU's own allowance, and the slowdown that is sunk, since the job bears it at any cap there.

        They are the job's allowance and 0, unless another GPU or node sets the pace.
        """
        sunk, pace_setter = 0.0, self._groups[0][0]
        if uuid not in self._groups[0]:
            # It may not spend a surplus, in case it runs a process that the job does not wait for.
            allowance = min(allowance, budget)
            sunk = likely_slowdown(self.tuned[pace_setter].estimator.curve, kept_mhz[pace_setter])
        if self.spans_nodes:
            allowance = nodes.following(self.tuned[uuid].estimator.curve, kept_mhz[uuid], allowance)
        return allowance, sunk

    def waits_for(self, uuid: str, caps_mhz: Mapping[str, int | None]) -> Card | None:
        """The GPU that this one waits for, if it has slack.

        A GPU that busy-waits looks fully busy, so slack is judged by the caps. The GPU whose cap lowers its
        clock least is taken for the slowest, and one whose cap goes clearly deeper has slack.
        """
        stretches = {peer: gpu.estimator.model.stretch(caps_mhz[peer]) for peer, gpu in self.tuned.items()}
        slowest = min(stretches, key=stretches.__getitem__)
        if stretches[uuid] >= stretches[slowest] + LOAD_TOLERANCE:
            return self.tuned[slowest].terms.card
        return self._untuned_pace_setter(uuid) if stretches[uuid] >= LOAD_TOLERANCE else None


def cheap_mhz(gpu: Tracked, kept_mhz: int | None) -> int | None:
    """The best cap that costs too little to disturb a probe, but none below that which the GPU may keep."""
    curve = gpu.estimator.curve
    if not (kept_mhz and curve.model.measured_mhz):
        return None
    return choose(curve, gpu.terms, Feasible(kept_mhz, allowance=CHEAP * gpu.terms.slowdown_budget))
