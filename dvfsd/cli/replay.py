"""`dvfsd replay`: put a trace through the daemon's own sampler and engine."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from dvfsd.cli.common import ConfigOption, JsonOption, format_table, print_json
from dvfsd.config.load import load_config
from dvfsd.config.profiles import load_profiles
from dvfsd.config.schema import Config
from dvfsd.daemon.engine import Engine
from dvfsd.gpu.trace import TraceGpu, play_trace
from dvfsd.records import Card, Decision, GpuSnapshot, Instant, Job, JobKind, Mode, Observation
from dvfsd.sampler.sampler import Sampler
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
    controlling = _engine(settings, Mode.CONTROL, cards)
    if as_json:
        for observation, decision in _decisions(controlling, observations):
            print_json(_row(cards[observation.uuid], observation, decision))
        return
    if any(card.simulated for card in cards.values()):
        print("SIMULATED trace: these figures come from a model.")
    changes = _changes(cards, _decisions(controlling, observations))
    print(format_table(("t_s", "GPU", "class", "would cap at", "because"), changes), end="\n\n")
    observing = _engine(settings, Mode.OBSERVE, cards)
    for _ in _decisions(observing, observations):
        pass
    for gpu in observing.snapshot().gpus:
        print(_summary(gpu))
    print(CAVEAT)


def observe_trace(file: Path) -> tuple[dict[str, Card], list[Observation]]:
    """One observation for each row, by time. The whole file is checked before anything is printed."""
    cards: dict[str, Card] = {}
    samplers: dict[str, Sampler] = {}
    observations = []
    for moment in play_trace(file):
        card = moment.gpu.card
        if card.uuid not in cards:
            cards[card.uuid] = card
            samplers[card.uuid] = _sampler(moment.gpu)
        # A cap that is new in this row may have been set just before it.
        observations.append(samplers[card.uuid].poll(moment.t_s, moment.setting, set_at_s=moment.t_s))
    return cards, sorted(observations, key=lambda observation: observation.end_s)


def _sampler(gpu: TraceGpu) -> Sampler:
    job = Job(f"recorded-on-{gpu.card.uuid}", JobKind.PROCESS)  # A trace does not say whose work it was.
    return Sampler(gpu, lambda pid: job)


def _engine(settings: Config, mode: Mode, cards: dict[str, Card]) -> Engine:
    # Schedules and power budgets belong to a time and a node, and a trace has neither.
    overrides = tuple(replace(override, mode=None) for override in settings.gpus)
    timeless = replace(
        settings, mode=mode, gpus=overrides, schedules=(), gpu_power_budget_watts=None, power_groups=()
    )
    engine = Engine(timeless, load_profiles(settings))
    for card in cards.values():
        engine.add(card)
    return engine


def _decisions(engine: Engine, observations: Sequence[Observation]) -> Iterator[tuple[Observation, Decision]]:
    for t_s, group in groupby(observations, key=lambda observation: observation.end_s):
        together = list(group)
        decisions = engine.cycle(together, Instant(monotonic_s=t_s, wall_s=t_s))
        yield from ((observation, decisions[observation.uuid]) for observation in together)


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
