"""The GPUs of one job on this node, which take their references and probes together.

A job *spans nodes* when its scheduler says so. It is *shared* when it has several GPUs, here or elsewhere.
A reference is *joint* when all of them take it at once.
"""

from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct

from dvfsd.policy.adaptive.curve import Curve
from dvfsd.policy.adaptive.evidence import Evidence
from dvfsd.policy.reasons import BoundReason
from dvfsd.records import Card, Terms

UNLIMITED = 100.0  # Stands in for an infinite budget, so that the account stays a number.
ALIKE = 0.06  # Data-parallel peers do amounts of work that agree within this. Unequal shares do not.


class Step(Enum):
    REFERENCE = auto()
    PROBE = auto()
    KEEP = auto()


class Team(Struct, frozen=True):
    step: Step
    since_s: float
    until_s: float
    descent_s: float  # When the latest reference ended.
    joint: bool  # Whether the job's other nodes share the present or latest reference.
    terms: Mapping[str, Terms] = {}  # Of the GPUs that are tuned.
    untuned: tuple[Card, ...] = ()
    evidence: Mapping[str, Evidence] = {}
    curves: Mapping[str, Curve] = {}  # As of the last review.
    allowance: float = 0.0  # The slowdown that it aimed for then.
    kept_mhz: Mapping[str, int | None] = {}  # The caps to hold outside references and probes.
    probes: Mapping[str, int] = {}  # The GPUs that the present step probes, and their caps.
    slot: int = 0  # The last round in which it took a reference.
    clock_adrift: bool = False

    @property
    def budget(self) -> float:
        return min((UNLIMITED, *(terms.slowdown_budget for terms in self.terms.values())))

    @property
    def spans_nodes(self) -> bool:
        return any(terms.spans_nodes for terms in self.terms.values())

    @property
    def shared(self) -> bool:
        return len(self.terms) > 1 or self.spans_nodes

    def bound_reason(self, uuid: str) -> BoundReason | None:
        """Why this GPU may not go below the safe bound, if it may not."""
        model = self.curves[uuid].model
        if any(terms.latency_sensitive for terms in self.terms.values()):
            return BoundReason.LATENCY_SENSITIVE
        if self.clock_adrift:
            return BoundReason.CLOCK_ADRIFT
        if not model.joint:
            return BoundReason.NOT_JOINT
        has_signal = model.time and not self.evidence[uuid].is_blind
        return None if has_signal or model.own_share < 1 else BoundReason.NO_SIGNAL

    def alike(self, uuid: str) -> list[str]:
        """This GPU, and those that do an equal share of the same work."""
        name, load = self.terms[uuid].card.name, self.curves[uuid].model.load
        return [
            peer
            for peer, curve in self.curves.items()
            if curve.terms.card.name == name and abs(curve.model.load - load) <= ALIKE * load
        ]

    def waits_for(self, uuid: str) -> Card | None:
        """The GPU that this one waits for, if it has slack.

        One that spins while it waits looks busy. Its slack shows as a cap that the slowest could not bear.
        """
        bounds = {
            peer: curve.model.safe_bound(self.kept_mhz.get(peer)) for peer, curve in self.curves.items()
        }
        slowest = min(bounds, key=bounds.__getitem__)
        if bounds[uuid] >= bounds[slowest] + ALIKE:
            return self.terms[slowest].card
        name, waits = self.terms[uuid].card.name, self.curves[uuid].model.own_share < 1
        unequal = (card for card in self.untuned if waits or card.name != name)
        return next(unequal, None) if bounds[uuid] >= ALIKE else None
