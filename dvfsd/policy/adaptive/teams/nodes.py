"""A job on several nodes. The nodes never talk, and the one with the lowest cap sets the pace of all.

Each node estimates from its own noisy counters, so among many there is always one that errs on the bold side.
These rules keep the nodes' caps close together, and limit what one node's error can cost.

A reference is a moment with no cap, a probe is a moment at a trial clock, and the allowance is the slowdown
that a node's account lets it aim for.
"""

import math

from dvfsd.policy.adaptive import probes
from dvfsd.policy.choose import likely_slowdown
from dvfsd.policy.tracked import Tracked

# A debt or a surplus of delay is worked off in this much time. Each node has its own account, and working
# their differences off quickly would drive their caps apart.
HORIZON_S = 200.0
# The allowance is at most this many times the budget, which about makes up for the references. A node that
# was held at a high cap seems to have a larger surplus, but the other nodes have spent that.
MAX_ALLOWANCE = 1.15
# A node answers for the delay that other nodes seem to cause only beyond this share of the budget. Less is
# mostly the noise in its own references.
EXCUSED_SHARE = 0.15
# The job passes every probe clock above its cap after each reference, so its probe clocks are this many times
# as far apart as one node's.
SPACING_FACTOR = 1.5
# A probe clock that is at most this share above the kept cap measures that cap well enough.
NEAR_SHARE = 0.01
# A node tries a new clock only if its likeliest slowdown is at most this many times the budget. The whole job
# waits for such a probe, and each node may make it in a different round.
MAX_TRIAL = 2.0


def common_probe_mhz(gpu: Tracked, budget: float, kept_mhz: int | None, step: int) -> int | None:
    """The clock to probe in this step, or None once the node has finished probing.

    Such a job learns only from probes, so it goes down the probe clocks after every reference. `step` counts
    the steps since then and names the probe clock, so that all nodes are on the same one. A node goes down to
    the first clock that passes its cap and really binds, and then tries at most one that is new.
    """
    clocks_mhz, curve = probes.probe_clocks_mhz(gpu, budget, SPACING_FACTOR), gpu.estimator.curve
    if step >= len(clocks_mhz):
        return None
    near_mhz, next_mhz = (kept_mhz or math.inf) * (1 + NEAR_SHARE), clocks_mhz[step]
    least_stretch = min(budget, probes.PROBE_SPACING)  # A clock that hardly binds shows nothing.
    passed = sum(mhz < near_mhz and curve.safe_bound(mhz) > least_stretch for mhz in clocks_mhz[:step])
    is_new = next_mhz < min(curve.model.measured_mhz, default=math.inf)
    is_worth_trying = is_new and likely_slowdown(curve, next_mhz) <= MAX_TRIAL * budget
    return next_mhz if passed == 0 or (passed == 1 and is_worth_trying) else None
