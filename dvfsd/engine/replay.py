"""Putting a trace through the daemon's own sampler and engine."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from msgspec.structs import replace

from dvfsd.config.profiles import load_profiles
from dvfsd.config.schema import Config
from dvfsd.engine.engine import Engine
from dvfsd.gpu.trace.playback import TraceGpu, play_trace
from dvfsd.records import Card, Decision, Instant, Job, JobKind, Mode, Observation
from dvfsd.sampler.sampler import Sampler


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


def replay_engine(settings: Config, mode: Mode, cards: dict[str, Card]) -> Engine:
    # Schedules and power budgets belong to a time and a node, and a trace has neither.
    overrides = tuple(replace(override, mode=None) for override in settings.gpus)
    timeless = replace(
        settings, mode=mode, gpus=overrides, schedules=(), gpu_power_budget_watts=None, power_groups=()
    )
    engine = Engine(timeless, load_profiles(settings))
    for card in cards.values():
        engine.add(card)
    return engine


def decisions_on(
    engine: Engine, observations: Sequence[Observation]
) -> Iterator[tuple[Observation, Decision]]:
    for t_s, group in groupby(observations, key=lambda observation: observation.end_s):
        together = list(group)
        decisions = engine.cycle(together, Instant(monotonic_s=t_s, wall_s=t_s))
        yield from ((observation, decisions[observation.uuid]) for observation in together)
