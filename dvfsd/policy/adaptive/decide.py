"""The adaptive policy's cap for one GPU, as a decision with its reason. `law.py` chooses that cap.

The allowance is the slowdown that the job may have now. It is above the budget if the job has so far been
delayed less than the budget permits, and below it if the job has been delayed more.
"""

from dvfsd.estimate.records import BaselineSource
from dvfsd.gpu.records import FULL_SPEED, Setting
from dvfsd.policy.adaptive.law import Law, Step
from dvfsd.policy.choose import ranged_slowdown
from dvfsd.policy.idle import decide_idle
from dvfsd.policy.obstacles import SILENT
from dvfsd.policy.reasons import Cause
from dvfsd.policy.records import Decision

# If no window of work has been measured for this long, a counter that the policy needs is gone.
UNMEASURED_S = 6.0


def decide_adaptive(law: Law, uuid: str) -> Decision:
    gpu, cap_mhz = law.team.tuned[uuid], law.cap_mhz(uuid)
    if idle := decide_idle(gpu, gpu.wake_debt_s):
        return idle
    if cap_mhz and gpu.watch.latest.end_s - gpu.watch.last_window_s > UNMEASURED_S:
        return SILENT
    if cap_mhz:
        cause, clause = _why_capped(law, uuid, cap_mhz)
        return Decision(Setting(cap_mhz), f"Capped at {cap_mhz} MHz{clause}.", cause.value)
    cause, clause = _UNCAPPED[law.step]
    if law.step is Step.KEEP and law.allowance < law.budget / 2:
        clause = "until the job has made up for the delay beyond its budget"
    return Decision(
        FULL_SPEED, f"At full speed {'because the GPU is idle' if gpu.watch.idle_s else clause}.", cause.value
    )


_UNCAPPED = {
    Step.REFERENCE: (Cause.REFERENCE, "for a few seconds, to measure the work without a cap"),
    Step.PROBE: (Cause.PROBE, "while another GPU of the job tries a lower clock"),
    Step.KEEP: (Cause.NO_SAVING, "because no lower clock is known to save energy within the budget"),
}


def _why_capped(law: Law, uuid: str, cap_mhz: int) -> tuple[Cause, str]:
    """The cause of a cap, and the clause that follows "Capped at N MHz" in its reason."""
    if law.step is Step.PROBE:
        return Cause.PROBE, " for a few seconds, while the job measures what a lower clock costs"
    curve = law.team.tuned[uuid].estimator.curve
    if bound_reason := law.bound_reason(uuid):
        return Cause.SAFE_BOUND, f", the safe bound for any work, because {bound_reason.value}"
    if card := law.team.waits_for(uuid, {peer: each.cap_mhz for peer, each in law.keepers.items()}):
        return Cause.SLACK, f", to just keep up with GPU {card.index} ({card.name}), which sets the pace"
    if curve.saturated_share > 1 / 2:
        return (
            Cause.SATURATED,
            ", with a margin, because this work saturates the counter that would show a slowdown",
        )
    saving = 1 - curve.energy_ratio(cap_mhz)
    # A curve that comes from the card's profile is a prediction, and was not measured on this work.
    takes = "should take" if curve.source is BaselineSource.PROFILE else "takes"
    ranged = ranged_slowdown(curve, cap_mhz)
    time = f"{' to '.join(f'{each:.1%}' for each in ranged.shown)} more {curve.slowdown_of.words}"
    about = "" if ranged.is_known else "about "
    energy = f"{about}{abs(saving):.0%} {'less' if saving > 0 else 'more'} energy"
    surplus = (
        ", from budget that it left unspent" if law.budget < min(ranged.shown[-1], law.allowance) else ""
    )
    return Cause.MEASURED, f", where this work {takes} {energy} for {time}{surplus}"
