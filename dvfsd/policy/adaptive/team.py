"""The GPUs of one job on this node. They take references together and spend from one account."""

import math
from collections.abc import Callable, Mapping
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.policy.adaptive.member import Member
from dvfsd.records import Terms

UNLIMITED = 100.0  # Stands in for an infinite budget, so that the account stays a number.
HORIZON_S = 60.0  # A debt or a surplus is worked off over about this long.
MOST_SAVED_S = 30.0  # The busy time whose allowance may be kept: a long quiet start buys no later licence.
MOST_ALLOWED = 1.2  # Of the budget, however large the surplus.


class Step(Enum):
    REFERENCE = auto()
    PROBE = auto()
    HOLD = auto()
    BLENDED = auto()  # The work changes too fast to measure, and holds the safe bound.


class Team(Struct, frozen=True):
    terms: Mapping[str, Terms]
    tuned: frozenset[str]  # The others are watched, since they may set the pace.
    members: Mapping[str, Member]
    in_step: bool  # False if it began under caps of other nodes, until its first slot.
    step: Step
    step_since_s: float
    window_since_s: float
    phase_since_s: float
    slot_s: float = -math.inf  # When its last slot began.
    in_slot: bool = False  # Whether the present reference is the slot's.
    clock_adrift: bool = False
    short_phases: int = 0  # In a row.
    balance_s: float = 0.0  # Delay that the budget allows and that has not been spent.

    @property
    def budget(self) -> float:
        return min(UNLIMITED, *(self.terms[uuid].slowdown_budget for uuid in self.tuned))

    @property
    def latency_sensitive(self) -> bool:
        return any(self.terms[uuid].latency_sensitive for uuid in self.tuned)

    @property
    def allowance(self) -> float:
        """The slowdown to aim for now."""
        return min(max(0.0, self.budget + self.balance_s / HORIZON_S), MOST_ALLOWED * self.budget)


def each_member(team: Team, change: Callable[[Member], Member]) -> Team:
    return replace(team, members={uuid: change(member) for uuid, member in team.members.items()})


def charged(team: Team) -> Team:
    """Enter the present window in the account. The job is as late as its most delayed GPU."""
    delay_s = max(member.delay_s for member in team.members.values())
    work_s = max(member.busy_s for member in team.members.values()) - delay_s
    balance_s = team.balance_s + team.budget * work_s - delay_s
    return replace(team, balance_s=min(balance_s, team.budget * MOST_SAVED_S))


def caution(team: Team) -> str:
    """Why the team may not go below the safe bound, if it may not."""
    if team.latency_sensitive:
        return "the GPU is latency-sensitive"
    if team.clock_adrift:
        return "the job spans nodes and this node's clock is not synchronised"
    if not team.in_step:
        return "the job was already running, and is yet to be measured on all of its GPUs at once"
    return ""
