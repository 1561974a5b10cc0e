"""What a GPU's share of its job means for its measurements: which of them still hold, and which to make.

Its share is its `load_ratio`: the time that its work takes, over that of the job's busiest GPU. A GPU that
waits for a busier one may spin meanwhile, and the counters show that as work.
"""

import math

from msgspec.structs import replace

from dvfsd.estimate.estimator import Estimator
from dvfsd.estimate.slack import Slack, less_waits
from dvfsd.policy.adaptive.probes import probe_clocks_mhz
from dvfsd.policy.choose import likely_slowdown
from dvfsd.policy.tracked import Tracked

# The model is not refitted when a GPU's share of its job moves by less than this.
SAME_SHARE = 0.03
# A share that moves by more than this outdates what was measured under caps.
NEW_SHARE = 0.15


def note_slack(estimator: Estimator, slack: Slack) -> None:
    """Tell the estimator the GPU's new slack, and drop or correct the measurements that it outdates."""
    before, has_gpm = estimator.slack, estimator.model.expected.has_gpm
    moved = abs(slack.load_ratio - before.load_ratio)
    estimator.slack = slack if moved > SAME_SHARE else replace(before, waits=slack.waits)
    # Measurements that were made under a cap, or that had the spinning taken out, depend on the old slack.
    if (slack.waits != before.waits or moved > NEW_SHARE) and (before.waits or estimator.model.measured_mhz):
        estimator.start_again()
    elif slack.waits and not before.waits:
        # All were made with no cap, so they can be kept once the spinning is taken out.
        estimator.forget_mix()
        estimator.rewrite(lambda row: replace(row, amounts=less_waits(row, has_gpm=has_gpm)))
    elif moved > SAME_SHARE:
        estimator.refit()


def slack_probe_mhz(gpu: Tracked, budget: float, kept_mhz: int | None) -> int | None:
    """The next untried probe clock, if the GPU's slack should cover it and all tried so far fit the budget.

    The fit alone may rule such a clock out for good. It takes opaque work to follow the clock in full, so
    work that slows less than that seems to have delayed the job, though it only used up its slack.
    """
    curve = gpu.estimator.curve
    tried_mhz = min(curve.model.measured_mhz, default=None)
    if tried_mhz is None or likely_slowdown(curve, tried_mhz) > budget:
        return None
    lower = [mhz for mhz in probe_clocks_mhz(gpu, budget) if mhz < min(tried_mhz, kept_mhz or math.inf)]
    is_covered = lower and gpu.estimator.slack.load_ratio * (1 + curve.safe_bound(lower[0])) <= 1 + budget
    return lower[0] if is_covered else None


def forget_waits(estimator: Estimator) -> None:
    """Take the waits out of the busy time. The job's GPUs have turned out equal, so they were only noise."""
    estimator.rewrite(lambda row: replace(row, busy_s=row.busy_s - row.waited_s, waited_s=0.0))
