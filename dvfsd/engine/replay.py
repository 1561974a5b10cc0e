"""Putting a trace through the daemon's own sampler and engine.

A trace is a recorded log of GPU readings. The sampler turns readings into observations, and the engine
decides on those. No GPU is touched.
"""

import gzip
import heapq
import pickle
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.base.errors import DvfsdError
from dvfsd.base.instant import Instant
from dvfsd.config.profiles import load_profiles
from dvfsd.config.records import Mode
from dvfsd.config.schema import Config
from dvfsd.engine.engine import Engine
from dvfsd.gpu.records import Card
from dvfsd.jobs.records import Job, JobKind
from dvfsd.policy.records import Decision
from dvfsd.sampler.records import Observation
from dvfsd.sampler.sampler import POLL_S, Sampler
from dvfsd.trace.playback import Moment, TraceGpu, play_trace


class Observed(Struct, frozen=True):
    """A trace as the sampler sees it, with remarks for the user on what it lacks."""

    cards: dict[str, Card]
    remarks: list[str]
    polls: Iterator[list[Observation]]  # In order of time, with one observation for each row.


@contextmanager
def observe_trace(file: Path) -> Iterator[Observed]:
    """Turn a trace into observations. The whole file is checked first, so that a bad one prints nothing.

    Each GPU's observations wait in a temporary file. Merging those puts them in order of time, in little
    memory, however the GPUs' rows were interleaved.
    """
    remarks: list[str] = []
    try:
        with ExitStack() as files:
            cards, spools = _spool(play_trace(file, remarks.append), files)
            in_order = heapq.merge(*map(_read_back, spools), key=lambda observation: observation.end_s)
            yield Observed(cards, remarks, _polls(in_order))
    except OSError as error:
        raise DvfsdError(
            f"cannot write a temporary file: {error.strerror}. Set TMPDIR to a folder with room."
        ) from error


def _spool(moments: Iterable[Moment], files: ExitStack) -> tuple[dict[str, Card], list[IO[bytes]]]:
    cards: dict[str, Card] = {}
    spools: list[IO[bytes]] = []
    gpus: dict[str, tuple[Sampler, gzip.GzipFile]] = {}
    with ExitStack() as writers:
        for moment in moments:
            card = moment.gpu.card
            if card.uuid not in cards:
                cards[card.uuid] = card
                spools.append(files.enter_context(TemporaryFile()))
                writer = writers.enter_context(gzip.GzipFile(fileobj=spools[-1], mode="wb", compresslevel=1))
                gpus[card.uuid] = _sampler(moment.gpu), writer
            sampler, writer = gpus[card.uuid]
            # A cap that is new in this row may have been set just before it.
            pickle.dump(sampler.poll(moment.t_s, moment.setting, set_at_s=moment.t_s), writer)
    return cards, spools


def _read_back(spool: IO[bytes]) -> Iterator[Observation]:
    spool.seek(0)
    with gzip.GzipFile(fileobj=spool, mode="rb") as reader:
        while reader.peek(1):
            yield pickle.load(reader)


def _polls(observations: Iterable[Observation]) -> Iterator[list[Observation]]:
    """Group the rows that were read together. nvidia-smi stamps each GPU's a few milliseconds later."""
    poll: dict[str, Observation] = {}
    latest_s = 0.0
    for observation in observations:
        if poll and (observation.uuid in poll or observation.end_s - latest_s > POLL_S / 2):
            yield list(poll.values())
            poll = {}
        poll[observation.uuid], latest_s = observation, observation.end_s
    yield list(poll.values())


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


def decisions_on(engine: Engine, poll: list[Observation]) -> list[tuple[Observation, Decision]]:
    decisions = engine.cycle(poll, Instant(monotonic_s=poll[-1].end_s, wall_s=poll[-1].end_s))
    return [(observation, decisions[observation.uuid]) for observation in poll]
