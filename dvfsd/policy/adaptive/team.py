"""The GPUs of one job on this node, which take their references and probes together."""

import math
from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct

from dvfsd.policy.adaptive.account import Account
from dvfsd.policy.adaptive.curve import Curve
from dvfsd.policy.adaptive.evidence import LATEST, Evidence
from dvfsd.policy.reasons import BoundReason, Cause, Plan
from dvfsd.records import Card, Terms

UNLIMITED = 100.0  # Stands in for an infinite budget, so that the account stays a number.
SHARED_BUDGET = 0.92  # Of several GPUs, the one whose estimate errs lowest sets the pace.
BLIND_DELAY_S = 0.25  # The most that is risked on work which no counter follows.
ALIKE = 0.06  # Data-parallel peers do amounts of work that agree within this. Unequal shares do not.


class Step(Enum):
    REFERENCE = auto()
    PROBE = auto()
    KEEP = auto()


class Member(Struct, frozen=True):
    plan: Plan = Plan(None, Cause.REFERENCE)
    evidence: Evidence = Evidence()
    curve: Curve | None = None  # This and the account are as of the last review.
    account: Account = Account()
    curve_since_s: float = -math.inf  # Earlier windows were of work that answered a cap differently.
    kept_mhz: int | None = None  # The cap of the last step that was neither a reference nor a probe.
    wake_debt_s: float = 0.0  # Delay from leaving the idle cap that the work since has not earned back.


class Team(Struct, frozen=True):
    step: Step
    since_s: float
    until_s: float
    joint: bool  # Whether the job's other nodes share the present or latest reference.
    terms: Mapping[str, Terms] = {}  # Of the GPUs that are tuned.
    untuned: tuple[Card, ...] = ()
    members: Mapping[str, Member] = {}
    slot: int = 0  # The last round in which it took a reference.
    extra_slot: int = 0  # The last round in which it took a second one.
    clock_adrift: bool = False

    @property
    def budget(self) -> float:
        least = min((terms.slowdown_budget for terms in self.terms.values()), default=math.inf)
        return min(least * (SHARED_BUDGET if len(self.terms) > 1 else 1.0), UNLIMITED)

    @property
    def spans_nodes(self) -> bool:
        return any(terms.spans_nodes for terms in self.terms.values())

    @property
    def shared(self) -> bool:
        """Whether the delay that a GPU measures may be another's doing."""
        return len(self.terms) > 1 or self.spans_nodes

    @property
    def curves(self) -> dict[str, Curve]:
        return {uuid: curve for uuid in self.terms if (curve := self.members[uuid].curve)}

    @property
    def allowance(self) -> float:
        """That of the GPU which is deepest in debt, since the delay that it sees may be any GPU's doing."""
        accounts = (self.members[uuid].account for uuid in self.curves)
        return min(account.allowance(self.budget, shared=self.shared) for account in accounts)

    def bound_reason(self, uuid: str) -> BoundReason | None:
        """Why this GPU may not go below the safe bound, if it may not."""
        model = self.curves[uuid].model
        if any(terms.latency_sensitive for terms in self.terms.values()):
            return BoundReason.LATENCY_SENSITIVE
        if self.clock_adrift:
            return BoundReason.CLOCK_ADRIFT
        if not model.joint:
            return BoundReason.NOT_JOINT
        return None if self._has_signal(uuid) or model.own_share < 1 else BoundReason.NO_SIGNAL

    def _has_signal(self, uuid: str) -> bool:
        """The lower the cap, the sooner a signal that has gone is given up."""
        model, evidence = self.curves[uuid].model, self.members[uuid].evidence
        blind = evidence.capped[-evidence.blind_windows :] if evidence.blind_windows else ()
        at_risk_s = sum(model.safe_bound(each.cap_mhz) * each.work.busy_s for each in blind)
        return bool(model.time) and evidence.blind_windows < LATEST and at_risk_s < BLIND_DELAY_S

    def alike(self, one: str, other: str) -> bool:
        """Whether two GPUs do equal shares of the same work."""
        first, second = (self.curves[uuid].model.load for uuid in (one, other))
        same_model = self.terms[one].card.name == self.terms[other].card.name
        return same_model and abs(first - second) <= ALIKE * first

    def waits_for(self, uuid: str) -> Card | None:
        """The GPU that this one waits for, if it has slack.

        One that spins while it waits looks busy. Its slack shows as a cap that the slowest could not bear.
        """
        bounds = {
            other: curve.model.safe_bound(self.members[other].kept_mhz)
            for other, curve in self.curves.items()
        }
        slowest = min(bounds, key=bounds.__getitem__)
        if bounds[uuid] >= bounds[slowest] + ALIKE and not self.alike(uuid, slowest):
            return self.terms[slowest].card
        name, waits = self.terms[uuid].card.name, self.curves[uuid].model.own_share < 1
        unequal = (card for card in self.untuned if waits or card.name != name)
        return next(unequal, None) if bounds[uuid] >= ALIKE else None
