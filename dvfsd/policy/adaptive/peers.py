"""How the GPUs of one job relate: which do the same work, and which wait for another."""

from collections.abc import Mapping
from statistics import median_high

from msgspec.structs import replace

from dvfsd.policy.adaptive.curve import Pace
from dvfsd.policy.adaptive.measurement import WINDOW_S, Measurement
from dvfsd.policy.adaptive.slowdown import usable_signals
from dvfsd.policy.adaptive.team import Team
from dvfsd.policy.clocks import stretch
from dvfsd.records import WorkClass

ALIKE = 0.06  # Data-parallel peers agree within this. Unequal shares of work do not.
PEER_NOISE_S = 0.02 * WINDOW_S  # Their readings of one window's delay agree within this.
PACE_BUSY_SHARE = 0.8  # A card that sets the pace of others is at least this busy,
WAITING_SHARE = 0.07  # and one that waits for it is less busy by at least this.
SLACK_STRETCH = 0.05  # A card that bears this much more than one with like work has been waiting for it.


def _alike(team: Team, one: str, other: str) -> bool:
    first, second = team.members[one].curve, team.members[other].curve
    if first is None or second is None or team.terms[one].card.name != team.terms[other].card.name:
        return False
    signals = usable_signals(first.phase)
    if first.pace or second.pace or signals != usable_signals(second.phase):
        return False
    these, those = first.phase.reference, second.phase.reference
    rates = [(these.rates_pct[signal], those.rates_pct[signal]) for signal in signals]
    return all(
        abs(this.mean - that.mean) <= ALIKE * this.mean + max(this.error, that.error)
        for this, that in [(these.busy_share, those.busy_share), *rates]
    )


def groups(team: Team) -> list[list[str]]:
    """The tuned GPUs that have a phase, gathered by the work that they do."""
    found: list[list[str]] = []
    for uuid, member in team.members.items():
        if uuid in team.tuned and member.curve:
            if group := next((group for group in found if _alike(team, group[0], uuid)), None):
                group.append(uuid)
            else:
                found.append([uuid])
    return found


def with_pooled_delays(team: Team) -> Team:
    """Keep the account from being charged the largest of several noisy readings of one delay."""
    members = dict(team.members)
    margins_s = {uuid: member.margin_s for uuid, member in members.items() if member.margin_s is not None}
    for uuid, margin_s in margins_s.items():
        # Beside a peer that measures more finely, a GPU counts only for what its noise cannot explain.
        noise_s = 2 * (margin_s - min(margins_s.values()))
        members[uuid] = replace(members[uuid], delay_s=max(members[uuid].delay_s - noise_s, 0.0))
    for group in groups(team):
        median_s = median_high(members[uuid].delay_s for uuid in group)
        for uuid in group:
            members[uuid] = replace(
                members[uuid], delay_s=max(median_s, members[uuid].delay_s - PEER_NOISE_S)
            )
    return replace(team, members=members)


def paces(references: Mapping[str, Measurement]) -> dict[str, Pace]:
    """For each GPU that visibly waits, the one that it waits for."""
    busiest = max(references, key=lambda uuid: references[uuid].busy_share.mean)
    busy_share = references[busiest].busy_share.mean
    return {
        uuid: Pace(busiest, busy_share)
        for uuid, window in references.items()
        if busy_share >= PACE_BUSY_SHARE and window.busy_share.mean <= busy_share - WAITING_SHARE
    }


def pace_setter(team: Team, uuid: str) -> str | None:
    """The GPU that a capped one waits for, if it has slack."""
    curves = {other: member.curve for other, member in team.members.items() if member.curve}
    if pace := curves[uuid].pace:
        return pace.uuid if pace.uuid in curves else None
    # A card that spins while it waits looks busy. Its slack shows as a cap that the slowest cannot bear.
    stretches = {
        other: stretch(curve.phase.reference_mhz, team.members[other].plan.cap_mhz)
        for other, curve in curves.items()
    }
    slowest = min(stretches, key=stretches.__getitem__)
    work_class = curves[uuid].phase.work_class
    has_slack = work_class is WorkClass.COMPUTE or work_class is curves[slowest].phase.work_class
    return slowest if has_slack and stretches[uuid] >= stretches[slowest] + SLACK_STRETCH else None
