"""`dvfsd replay`: what dvfsd would make of a trace.

A trace is a recorded log of GPU readings. It is fed to the daemon's own decision code, and no clock is set. A
profile gives the power and speed that a card is expected to have at each clock.
"""

import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from dvfsd.base.text import printable
from dvfsd.cli.choosing import SIMULATED_NOTICE
from dvfsd.cli.common import ConfigOption, JsonOption, print_json, warn
from dvfsd.cli.settings import load_config_or_defaults
from dvfsd.config.records import Mode
from dvfsd.config.schema import Config
from dvfsd.config.values import format_budget
from dvfsd.engine.replay import Observed, decisions_on, observe_trace, replay_engine
from dvfsd.engine.replay_holes import with_holes_handled
from dvfsd.engine.snapshot import GpuSnapshot
from dvfsd.gpu.records import Card
from dvfsd.policy.records import Decision, Terms
from dvfsd.sampler.records import Observation

CAVEAT = "A recording cannot answer a cap, so the adaptive policy goes by the profile where it would measure."
# A `rich` table would hold every line back until the end, and a trace may have hours of them.
CHANGE = "{:<9} {:<4} {:<14} {:<13} {}"


def replay(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="From `dvfsd record`, or from `nvidia-smi --query-gpu=... --format=csv`."
        ),
    ],
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what dvfsd would make of a trace or an nvidia-smi log. Touches no GPU."""
    settings = load_config_or_defaults(config)
    with observe_trace(file) as trace:
        (_print_rows if as_json else _print_changes)(with_holes_handled(trace), settings)
    sys.stdout.flush()
    for remark in trace.remarks:
        warn(remark)


def _print_rows(trace: Observed, settings: Config) -> None:
    controlling = replay_engine(settings, Mode.CONTROL, trace.cards)
    for poll in trace.polls:
        for observation, decision in decisions_on(controlling, poll):
            print_json(_row(trace.cards[observation.uuid], observation, decision))


def _print_changes(trace: Observed, settings: Config) -> None:
    """Each change that control mode would make, and then what observe mode would say of each GPU."""
    controlling = replay_engine(settings, Mode.CONTROL, trace.cards)
    observing = replay_engine(settings, Mode.OBSERVE, trace.cards)
    if any(card.simulated for card in trace.cards.values()):
        print(SIMULATED_NOTICE)
    print(CHANGE.format("t_s", "GPU", "class", "would cap at", "because"))
    shown: dict[str, object] = {}
    for poll in trace.polls:
        # This is run only for its totals, which the summary prints.
        decisions_on(observing, poll)
        for observation, decision in decisions_on(controlling, poll):
            state = (observation.work_class, decision.setting.cap_mhz, decision.cause)
            if shown.get(observation.uuid) != state:
                shown[observation.uuid] = state
                print(_change(trace.cards[observation.uuid], observation, decision))
    print()
    for gpu in observing.snapshot().gpus:
        print(_summary(gpu))
    print(CAVEAT)


def _row(card: Card, observation: Observation, decision: Decision) -> dict[str, object]:
    return {
        "t_s": observation.end_s,
        "class": observation.work_class,
        "gpu": card.index,
        "uuid": card.uuid,
        "simulated": card.simulated,
        "recorded_cap_mhz": observation.setting.cap_mhz,
        "cap_mhz": decision.setting.cap_mhz,
        "reason": decision.reason,
    }


def _change(card: Card, observation: Observation, decision: Decision) -> str:
    cap = f"{decision.setting.cap_mhz} MHz" if decision.setting.cap_mhz else "-"
    reason = printable(decision.reason)
    return CHANGE.format(f"{observation.end_s:.1f}", card.index, observation.work_class.value, cap, reason)


def _summary(gpu: GpuSnapshot) -> str:
    card, totals = gpu.terms.card, gpu.totals
    parts = [f"GPU {card.index} ({printable(card.name)}, profile {printable(gpu.terms.profile.name)}):"]
    classes = [
        f"{spent.seconds:.1f} s {name.value}" for name, spent in gpu.class_totals.items() if spent.seconds
    ]
    parts.append(f"{', '.join(classes) or 'a single reading'}.")
    if totals.energy_j:
        parts.append(f"It used {totals.energy_j:.0f} J.")
    if totals.observed_j and card.levers and not totals.capped_s:
        low, high = totals.predicted_low_j / totals.observed_j, totals.predicted_high_j / totals.observed_j
        likely = totals.predicted_likely_j / totals.observed_j
        saving = f"about {likely:.0%} ({low:.0%} to {high:.0%})"
        parts.append(f"The profile predicts a saving of {saving} {_under(gpu.terms)}.")
    return " ".join(parts)


def _under(terms: Terms) -> str:
    if terms.policy.ignores_budget(latency_sensitive=terms.latency_sensitive):
        return f"with policy {terms.policy.value}, which ignores the budget"
    if terms.slowdown_budget == math.inf:
        return "with an unlimited budget"
    return f"with a budget of {format_budget(terms.slowdown_budget)} of {terms.slowdown_of.words}"
