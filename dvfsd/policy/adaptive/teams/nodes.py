"""A job on several nodes. The nodes never talk, and the one with the lowest cap sets the pace of all.

Each node estimates from its own noisy counters, so among many there is always one that errs on the bold side.
These rules keep the nodes' caps close together, and limit what one node's error can cost.

A reference is a moment with no cap, a probe is a moment at a trial clock, and the allowance is the slowdown
that a node's account lets it aim for.
"""

import math

from dvfsd.estimate.curve import Curve
from dvfsd.estimate.ranges import TOLERANCE
from dvfsd.estimate.regression import STANDARD_ERRORS
from dvfsd.policy.adaptive import probes
from dvfsd.policy.adaptive.slots import ROUND_S, STEP_S
from dvfsd.policy.adaptive.teams.blame import recent_slowdown
from dvfsd.policy.choose import likely_slowdown, lower_slowdown, masked_slowdown, upper_slowdown
from dvfsd.policy.tracked import Tracked

# A debt or a surplus of delay is worked off in this much time. Each node has its own account, and working
# their differences off quickly would drive their caps apart.
HORIZON_S = 200.0
# The job's first reference lasts this long. Nodes that chose their first caps from two seconds of work would
# differ widely, and the next reference may be a minute away.
FIRST_REFERENCE_S = 10.0
# Doubt excuses at most this share of a cap's likeliest slowdown, or a small budget could be far overspent.
EXCUSED_SHARE = 0.2
# After each reference the job probes every probe clock down to its cap. To make those fewer, they are this
# many times as far apart as for a job on one node.
SPACING_FACTOR = 1.5
# A probe clock that is at most this share above the kept cap measures that cap well enough.
NEAR_SHARE = 0.01
DEEPER_PROBES = 1  # A node may probe this many clocks beyond the first that passes its cap.
# Without GPM, NVML's fine counters, a card samples only half of the time, and each card a different half. A
# probe then lasts this many steps, so that the nodes' estimates agree better.
STEPS_WITHOUT_GPM = 2


def charges(by_others: float, curve: Curve, cap_mhz: int | None) -> tuple[float, float]:
    """The least and the most that the job was slowed while this node had this cap.

    `by_others` is the slowdown that other nodes seem to cause. The account lowers the cap only if it has a
    surplus even when charged the most, and raises it only if it is in debt even when charged the least.
    Anything between may be this node's own noise, and acting on that would drive the caps apart.
    """
    by_others *= curve.busy_share_of_measure
    likely = likely_slowdown(curve, cap_mhz)
    least = max(lower_slowdown(curve, cap_mhz), likely - min(TOLERANCE, EXCUSED_SHARE * likely))
    return least + by_others, upper_slowdown(curve, cap_mhz) + by_others


def following(curve: Curve, kept_mhz: int | None, allowance: float) -> float:
    """The allowance, raised so that the margin does not hold a node back from the pace that the job has.

    Whatever misleads the counters about this node's cap misleads them about that pace as well. So a cap whose
    likeliest slowdown fits the allowance needs only to be clearly faster than the job, by the fit's error.

    `free` is a lower bound on the slowdown that the job has anyway. `choose` tests the likeliest slowdown
    plus its margin. With that margin added here, the likeliest alone must fit both `free` and the allowance.
    """
    # A node with no cap takes the margin of the highest one that it has measured.
    cap_mhz = kept_mhz or max(curve.model.measured_mhz, default=None)
    impact, scale = curve.at(cap_mhz), curve.busy_share_of_measure
    # This is the part of the upper estimate that comes from noise. Masked slowdown is never excused.
    margin = min(
        (impact.margin * scale - TOLERANCE) * (1 - impact.overlap),
        upper_slowdown(curve, cap_mhz) - likely_slowdown(curve, cap_mhz),
    )
    free = recent_slowdown(curve) - STANDARD_ERRORS * impact.error * scale
    return max(allowance, min(free, allowance) + margin) if free > 0 else allowance


def headroom(gpu: Tracked, budget: float) -> float:
    """The slowdown that a round's reference and higher probes leave unspent, as a mean over the round.

    Each node plans to spend this under its kept cap. Left to the accounts, it would be spent late, and only
    by the boldest nodes, which are the ones that find a surplus. What the lower probes overspend is left to
    the accounts, since only some of the nodes make those. But a node repays only what its counters show, so
    the largest overspending that they may mask comes out of the headroom.
    """
    curve = gpu.estimator.curve
    clocks_mhz = probes.probe_clocks_mhz(gpu, budget, SPACING_FACTOR)
    unspent = {mhz: budget - upper_slowdown(curve, mhz) for mhz in clocks_mhz}
    tried_mhz = curve.model.measured_mhz.intersection(clocks_mhz)
    unpaid = max([0.0, *(min(-unspent[mhz], masked_slowdown(curve, mhz)) for mhz in tried_mhz)])
    by_probes = sum(max(each, 0.0) for each in unspent.values()) - unpaid
    return max(budget + by_probes * _probe_steps(curve), 0.0) * STEP_S / ROUND_S


def common_probe_mhz(gpu: Tracked, budget: float, kept_mhz: int | None, step: int) -> int | None:
    """The clock to probe in this step, or None once the node has finished probing.

    Such a job learns only from probes, so it goes down the probe clocks after every reference. `step` counts
    the steps since then and names the probe clock, so that all nodes are on the same one. A node goes down to
    the first clock that passes its cap and really binds. If that clock is likely to fit the budget, it goes
    on to one more, whose larger slowdown stands out better from the noise.

    A clock at which utilization.memory sticks at 100 may only seem to fit. The next one is then tried just
    until it has shown whether the counter comes unstuck there.
    """
    clocks_mhz, curve = probes.probe_clocks_mhz(gpu, budget, SPACING_FACTOR), gpu.estimator.curve
    place = step // _probe_steps(curve)
    if place >= len(clocks_mhz):
        return None
    near_mhz, next_mhz = (kept_mhz or math.inf) * (1 + NEAR_SHARE), clocks_mhz[place]
    least_stretch = min(budget, probes.PROBE_SPACING)  # A clock that hardly binds shows nothing.
    passed = sum(mhz < near_mhz and curve.safe_bound(mhz) > least_stretch for mhz in clocks_mhz[:place])
    if not passed:
        return next_mhz
    last_mhz = clocks_mhz[place - 1]
    masked = masked_slowdown(curve, last_mhz) if next_mhz in curve.model.saturated_shares else 0.0
    may_go_deeper = passed <= DEEPER_PROBES and likely_slowdown(curve, last_mhz) + masked <= budget
    return next_mhz if may_go_deeper else None


def _probe_steps(curve: Curve) -> int:
    return 1 if curve.model.expected.has_gpm else STEPS_WITHOUT_GPM
