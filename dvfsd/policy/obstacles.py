"""What keeps a GPU uncapped, whatever the policy would choose.

A GPU's terms are the settings in force for it, and its watch holds its recent readings. A lever is the
driver's control that sets a cap, and a hold is a demand for full speed.
"""

from dvfsd.config.records import PolicyName
from dvfsd.gpu.records import FULL_SPEED, Lever
from dvfsd.policy.records import Decision, Terms
from dvfsd.policy.watch import Watch
from dvfsd.sampler.records import Observation

# A cap is lifted after this long with no believable utilization, so that a reading or two may be lost or
# absurd.
UNTRUSTED_S = 0.5
SILENT = Decision(FULL_SPEED, "Not capped, because it gives no readings.", cause="no_data")
FAILED = Decision(
    FULL_SPEED, "Not capped, because the policy failed on this job. See the log.", cause="error"
)
EMPTY = Decision(FULL_SPEED, "Not capped, because no process uses the GPU.", cause="empty")


def _uncapped(cause: str, clause: str) -> Decision:
    """A decision to set no cap.

    Its reason does not say "full speed", as the obstacle may be someone else's lock, or may make the clock
    unreadable.
    """
    return Decision(FULL_SPEED, f"Not capped: {clause.rstrip('.')}.", cause=cause)


def obstacle(terms: Terms, watch: Watch) -> Decision | None:
    """The decision to leave a GPU uncapped, if its settings or its readings rule a cap out."""
    latest = watch.latest
    if barred := _by_terms(terms):
        return barred
    if latest.end_s - watch.trusted_s > UNTRUSTED_S:
        return _uncapped("no_data", latest.doubt or "its utilization cannot be read")
    if latest.jobs == ():
        return EMPTY
    if latest.graphics and not terms.tune_graphics:
        return _uncapped("graphics", "it runs graphics, which is capped only with `tune_graphics: true`")
    return None


def is_spared(terms: Terms, seen: Observation) -> bool:
    """Whether the GPU's settings, or graphics work on it, forbade a cap.

    Such time does not count as tuned. Time in which the policy itself chose full speed does.
    """
    return _by_terms(terms) is not None or (seen.graphics and not terms.tune_graphics)


def _by_terms(terms: Terms) -> Decision | None:
    if terms.hold:
        return _uncapped("hold", terms.hold)
    if terms.lever is Lever.NONE:
        return _uncapped("no_lever", terms.card.no_lever_reason or "the card has no lever")
    if terms.lever is Lever.POWER_LIMIT and terms.policy is PolicyName.ADAPTIVE:
        lacking = terms.card.no_lever_reason or "its lever is the power limit"
        return _uncapped("no_lever", f"the adaptive policy needs a clock lever, and {lacking}")
    if terms.lever is not Lever.POWER_LIMIT and not terms.card.clocks_mhz:
        return _uncapped("no_lever", "the card lists no supported clocks")
    if terms.policy is PolicyName.ADAPTIVE and terms.slowdown_budget == 0:
        return _uncapped("hold", "the slowdown budget is 0")
    return None
