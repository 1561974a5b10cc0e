"""`dvfsd replay`: what dvfsd would make of a trace."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from dvfsd.cli.choosing import SIMULATED_NOTICE
from dvfsd.cli.common import ConfigOption, JsonOption, format_table, print_json
from dvfsd.config.load import load_config
from dvfsd.engine.replay import decisions_on, observe_trace, replay_engine
from dvfsd.records import Card, Decision, GpuSnapshot, Mode, Observation
from dvfsd.text import printable

CAVEAT = "A recording cannot answer a cap, so the adaptive policy gets no further than its first step."


def replay(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A trace, as `dvfsd record` writes it.")],
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what dvfsd would make of a trace, and do in control mode. Touches no GPU."""
    settings = load_config(config)
    cards, observations = observe_trace(file)
    controlling = replay_engine(settings, Mode.CONTROL, cards)
    if as_json:
        for observation, decision in decisions_on(controlling, observations):
            print_json(_row(cards[observation.uuid], observation, decision))
        return
    if any(card.simulated for card in cards.values()):
        print(SIMULATED_NOTICE)
    changes = _changes(cards, decisions_on(controlling, observations))
    print(format_table(("t_s", "GPU", "class", "would cap at", "because"), changes), end="\n\n")
    observing = replay_engine(settings, Mode.OBSERVE, cards)
    for _ in decisions_on(observing, observations):
        pass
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


def _changes(
    cards: dict[str, Card], decided: Iterator[tuple[Observation, Decision]]
) -> Iterator[Sequence[object]]:
    shown: dict[str, object] = {}
    for observation, decision in decided:
        cap_mhz = decision.setting.cap_mhz
        if shown.get(observation.uuid) != (state := (observation.work_class, cap_mhz, decision.cause)):
            shown[observation.uuid] = state
            yield (
                f"{observation.end_s:.1f}",
                cards[observation.uuid].index,
                observation.work_class.value,
                cap_mhz and f"{cap_mhz} MHz",
                decision.reason,
            )


def _summary(gpu: GpuSnapshot) -> str:
    card, totals = gpu.terms.card, gpu.totals
    parts = [f"GPU {card.index} ({printable(card.name)}, profile {printable(gpu.terms.profile.name)}):"]
    classes = [
        f"{spent.seconds:.1f} s {name.value}" for name, spent in gpu.class_totals.items() if spent.seconds
    ]
    parts.append(f"{', '.join(classes) or 'a single reading'}.")
    if totals.energy_j:
        parts.append(f"It used {totals.energy_j:.0f} J.")
    if totals.observed_j and not totals.capped_s:
        low, high = totals.predicted_low_j / totals.observed_j, totals.predicted_high_j / totals.observed_j
        parts.append(f"The profile predicts a saving of {low:.0%} to {high:.0%}.")
    return " ".join(parts)
