"""What a job's user asks for, and how much of that the operator allows."""

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.config.records import Server, SlowdownOf
from dvfsd.config.schema import Jobs


class Choice(Struct, frozen=True):
    tune: bool | None = None  # This is None if the user has not chosen.
    slowdown_budget: float | None = None
    slowdown_of: SlowdownOf | None = None
    latency_sensitive: bool = False
    server: Server | None = None  # Its latency targets, and where its metrics are.
    warnings: tuple[str, ...] = ()  # Why something asked for is missing, each as a clause with no subject.


def grant(asked: Choice, allowed: Jobs) -> Choice:
    """The part of a user's choice that the operator allows, with a warning for each thing that was cut."""
    choice, warnings = asked, list(asked.warnings)
    # An opt-out can be refused only where a job may be tuned without asking for it.
    tuned_unasked = not allowed.opt_in or any(rule.tune for rule in allowed.rules)
    if asked.tune is False and tuned_unasked and not allowed.allow_opt_out:
        choice = replace(choice, tune=None)
        warnings.append("opts out, which jobs.allow_opt_out forbids, so the default applies")
    if asked.slowdown_budget is not None:
        budget = min(max(asked.slowdown_budget, allowed.min_slowdown_budget), allowed.max_slowdown_budget)
        if budget != asked.slowdown_budget:
            choice = replace(choice, slowdown_budget=budget)
            warnings.append(f"is outside the operator's bounds, so its budget is {budget * 100:g}%")
    # A latency target can force full speed, as an opt-out does. So unless the operator has set
    # allow_latency_targets, a target is allowed wherever an opt-out is.
    by_default = allowed.allow_latency_targets is None and (allowed.allow_opt_out or not tuned_unasked)
    if asked.server and not (allowed.allow_latency_targets or by_default):
        choice = replace(choice, server=None)
        warnings.append("has latency targets, which need jobs.allow_latency_targets, so a budget applies")
    return replace(choice, warnings=tuple(warnings))
