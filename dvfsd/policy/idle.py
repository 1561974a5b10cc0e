"""Capping a GPU whose context is open but idle. Such a context keeps an H100 at 120 W, against 75 W.

Work that arrives under the cap runs slowly until the next poll lifts it, and that delay counts against the
slowdown budget. A GPU's terms are the settings in force for it, and its watch holds its recent readings.
"""

from dvfsd.config.records import PolicyName, WorkClass
from dvfsd.gpu.records import Lever, Setting
from dvfsd.policy.choose import Feasible, choose
from dvfsd.policy.records import Decision, Terms
from dvfsd.policy.tracked import Tracked
from dvfsd.sampler.records import Observation

IDLE_S = 10.0  # A GPU is capped after it has been idle this long, which outlasts the pauses in a running job.
# The wait for the idle cap grows by this many seconds for each second of debt. The debt is the delay of work
# that arrived under the cap, until the job has earned it back. So rare short requests are not slowed every
# time.
WAIT_PER_DEBT = 1000.0


def is_held_idle(gpu: Tracked) -> bool:
    """Whether a process keeps its context on the GPU, and has given it no work for `IDLE_S`."""
    return bool(gpu.watch.latest.jobs) and gpu.watch.idle_s >= IDLE_S


def idle_cap_mhz(gpu: Tracked, terms: Terms, debt_s: float = 0.0) -> int | None:
    """The cap for an idle GPU, or None unless it has idled long enough and a cap would lower its clock."""
    watch, profile = gpu.watch, terms.profile
    if not watch.latest.jobs or watch.idle_s < IDLE_S + WAIT_PER_DEBT * debt_s:
        return None
    clocks_mhz = profile.fixed_clocks_mhz if terms.policy is PolicyName.FIXED else profile.min_clocks_mhz
    wanted_mhz, uncapped_mhz = clocks_mhz.get(WorkClass.IDLE), watch.uncapped and watch.uncapped.sm_mhz
    # Latency-sensitive work must not start slowly, and a card driven by its power limit takes no clock cap.
    if not (wanted_mhz and uncapped_mhz) or terms.latency_sensitive or terms.lever is Lever.POWER_LIMIT:
        return None
    cap_mhz = choose(gpu.estimator.curve, terms, Feasible(wanted_mhz, only_lowest=True))
    return cap_mhz if cap_mhz and cap_mhz < uncapped_mhz else None


def wake_debt_s(debt_s: float, terms: Terms, seen: Observation, *, waking: bool) -> float:
    """The delay that the idle cap has caused and the budget has not yet covered, after one more poll.

    `waking` says that the poll found work under the idle cap. The clock that the work would have had is then
    unknown, so the top clock is assumed.
    """
    busy_s, cap_mhz = (seen.busy_share or 0.0) * seen.window_s, seen.setting.cap_mhz
    if waking:
        busy_s += seen.window_s  # Utilization lags, so the work may have run for one more poll than it shows.
    # `work_s` is the busy time with no cap. The rest is delay, and each second of work repays the budget's
    # share.
    work_s = busy_s * cap_mhz / terms.card.clocks_mhz[-1] if waking and cap_mhz else busy_s
    return max(0.0, debt_s + busy_s - work_s - min(terms.slowdown_budget, 1.0) * work_s)


def decide_idle(gpu: Tracked, debt_s: float) -> Decision | None:
    """Deep idle, which lowers the memory clock too, or else the idle cap. None if neither is due."""
    if deep := gpu.deep_idle.decide(gpu.terms, gpu.watch):
        return deep
    if (cap_mhz := idle_cap_mhz(gpu, gpu.terms, debt_s)) is None:
        return None
    reason = f"Capped at {cap_mhz} MHz because a process holds the GPU but gives it no work."
    return Decision(Setting(cap_mhz), reason, cause="idle")
