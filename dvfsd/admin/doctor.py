"""What each card offers, and what stands in the way of controlling it. It only reads.

This is the work of `dvfsd doctor`. A lever is one of the driver's controls, such as locked clocks, and a
counter is a group of readings. Deep idle locks an idle card's memory and SM clocks at their lowest. The
journal is the record on disk of the settings that dvfsd must undo.
"""

import math
import os
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict, replace

from dvfsd.actuator.journal import Journal
from dvfsd.actuator.owner import LOADED_BUSY_SHARE
from dvfsd.actuator.restore import CONNECT_DEADLINE_S
from dvfsd.admin.card_notes import card_notes
from dvfsd.admin.leftovers import unlisted_settings
from dvfsd.admin.places import profile_dir_problem, state_dir_warning
from dvfsd.base.deadline import each_in_time
from dvfsd.base.errors import DvfsdError
from dvfsd.base.instant import Instant
from dvfsd.base.paths import runtime_dir
from dvfsd.config.matching import for_card, servers_here
from dvfsd.config.profiles import Profiles, load_profiles
from dvfsd.config.records import Mode, PolicyName, WorkClass
from dvfsd.config.schema import Config
from dvfsd.config.unmatched import unmatched
from dvfsd.config.values import format_wait
from dvfsd.daemon.control.client import NoDaemonError, request
from dvfsd.daemon.control.protocol import Status, StatusRequest
from dvfsd.daemon.control.status import without_target
from dvfsd.engine.engine import Engine
from dvfsd.engine.servers import SILENT_S, STUCK
from dvfsd.gpu.protocol import Driver
from dvfsd.gpu.records import Card, Counter, Lever, Link, Sample
from dvfsd.jobs.identify import Identifier
from dvfsd.policy.power.budgets import check_power_budgets
from dvfsd.policy.records import Terms
from dvfsd.sampler.checks import plausible
from dvfsd.sampler.sampler import POLL_S
from dvfsd.servers.http import HttpSource
from dvfsd.servers.owners import Owners
from dvfsd.servers.reader import Reader
from dvfsd.servers.records import Demand

CARDS_S = 15.0  # A card that has not answered in this time is reported as hung.
OWN_PROCESS = Path("/proc/self")
CAP_SYS_ADMIN = 21  # Its bit in a mask of capabilities.
EVERY_UID = str(2**32 - 1)  # Only the host's own user namespace maps this many uids.
REFUSED = "none, because the driver refused the daemon a memory lock"

# The reading that shows whether a counter works.
READINGS = {
    Counter.UTILIZATION: "util_gpu_pct",
    Counter.CLOCKS: "sm_mhz",
    Counter.POWER: "power_w",
    Counter.EVENT_REASONS: "event_reasons",
    Counter.TEMPERATURE: "temp_c",
    Counter.POWER_LIMIT: "power_limit_w",
    Counter.PROCESSES: "pids",
    Counter.PROCESS_USE: "use_pct",
    Counter.MEDIA: "media_active",
    Counter.ENERGY: "energy_j",
    Counter.PCIE: "pcie",
    Counter.NVLINK: "nvlink",
    Counter.GPM: "gpm",
}


class GpuCheckup(Struct, frozen=True):
    index: int
    up: bool
    obstacles: tuple[str, ...]  # These keep dvfsd from controlling this GPU.
    uuid: str | None = None  # A GPU that does not answer has only an index.
    name: str | None = None
    architecture: str | None = None
    board: str | None = None
    mode: Mode | None = None
    profile: str | None = None
    assumed_classes: tuple[WorkClass, ...] = ()  # Those whose curve in the profile was not measured.
    lever: Lever | None = None
    levers: tuple[Lever, ...] = ()
    counters: tuple[Counter, ...] = ()
    failing_counters: tuple[Counter, ...] = ()  # The card has them, but gave no value, or an impossible one.
    sm_clock_range_mhz: tuple[int, int] | None = None
    memory_clock_range_mhz: tuple[int, int] | None = None  # None if it takes no memory lock.
    deep_idle: str | None = None  # In words, whether the card has it.
    power_limit_watts: float | None = None  # The limit that is enforced.
    power_profiles: tuple[str, ...] | None = None  # These two are None on a card that lacks them.
    power_smoothing: bool | None = None
    link_capacity_bytes_per_second: dict[Link, float] = {}
    notes: tuple[str, ...] = ()


class Checkup(Struct, frozen=True):
    driver_problem: str | None
    obstacles: tuple[str, ...]  # These keep dvfsd from controlling any GPU.
    warnings: tuple[str, ...]  # What would go wrong only in the service, or only on several nodes.
    daemon_running: bool
    daemon_problems: tuple[str, ...]  # The daemon's sandbox may hide what this process can see.
    gpus: tuple[GpuCheckup, ...]


def check_node(driver: Driver, config: Config) -> Checkup:
    profiles = load_profiles(config)
    engine = Engine(config, profiles)
    [count] = each_in_time([driver.connect], CONNECT_DEADLINE_S)
    indices = range(0 if isinstance(count, DvfsdError) else count)
    found = each_in_time([partial(_read_card, driver, index) for index in indices], CARDS_S)
    for outcome in found:
        if not isinstance(outcome, DvfsdError):
            engine.add(outcome[0])
    # One empty cycle works out each GPU's mode, lever and profile just as the daemon would.
    engine.cycle([], Instant(time.monotonic(), time.time()))
    gpus = tuple(
        GpuCheckup(index, False, (str(outcome),))
        if isinstance(outcome, DvfsdError)
        else _check_gpu(engine.terms[outcome[0].uuid], *outcome[1:], config, profiles)
        for index, outcome in enumerate(found)
    )
    # `count` is the error if the driver would not open.
    no_gpus = str(count or "the NVIDIA driver finds no GPU. Check `nvidia-smi -L`.")
    daemon_problems, refused = _ask_daemon()
    gpus = tuple(replace(gpu, deep_idle=REFUSED) if gpu.uuid in refused else gpu for gpu in gpus)
    return Checkup(
        driver_problem=None if gpus else no_gpus,
        obstacles=(
            *_node_obstacles(config, engine.cards),
            # A running daemon reports these itself.
            *(_server_problems(config) if daemon_problems is None else ()),
        ),
        warnings=tuple(filter(None, (profile_dir_problem(config), state_dir_warning(config)))),
        daemon_running=daemon_problems is not None,
        daemon_problems=daemon_problems or (),
        gpus=gpus,
    )


def _read_card(driver: Driver, index: int) -> tuple[Card, Sample, tuple[str, ...], str | None]:
    """The card, one sample, notes for the operator, and a sentence on any clock lock that is not dvfsd's."""
    gpu = driver.open(index)
    gpu.read({Counter.GPM, Counter.NVLINK})  # These are rates, and need a window.
    time.sleep(POLL_S)
    sample = plausible(gpu.read(gpu.card.counters), gpu.card)
    unlisted = unlisted_settings(gpu, driver.controls(index))
    # dvfsd tunes below another owner's power limit or application clocks, but stands aside for a lock.
    # Under a light load, a card may have chosen its low clock itself.
    loaded = (sample.util_gpu_pct or 0) >= 100 * LOADED_BUSY_SHARE
    lock = unlisted.pop(Lever.LOCKED_CLOCKS, None) if loaded else None
    return gpu.card, sample, (*card_notes(gpu, sample), *unlisted.values()), lock


def _check_gpu(
    terms: Terms, sample: Sample, notes: tuple[str, ...], lock: str | None, config: Config, profiles: Profiles
) -> GpuCheckup:
    card, readings = terms.card, asdict(sample)
    counters = [counter for counter in Counter if counter in card.counters]
    return GpuCheckup(
        index=card.index,
        up=True,
        obstacles=(*_gpu_obstacles(terms, sample), *filter(None, [lock])),
        uuid=card.uuid,
        name=card.name,
        architecture=card.architecture,
        board=card.board,
        mode=terms.mode,
        profile=terms.profile.name,
        assumed_classes=tuple(profiles.assumed_classes(card, for_card(config, card))),
        lever=terms.lever,
        levers=card.levers,
        counters=tuple(counters),
        failing_counters=tuple(counter for counter in counters if readings[READINGS[counter]] is None),
        sm_clock_range_mhz=(card.clocks_mhz[0], card.clocks_mhz[-1]) if card.clocks_mhz else None,
        memory_clock_range_mhz=card.memory_range_mhz,
        deep_idle=_deep_idle(terms),
        power_limit_watts=sample.power_limit_w,
        power_profiles=sample.power_features.profiles,
        power_smoothing=sample.power_features.smoothing,
        link_capacity_bytes_per_second=dict(card.link_capacity_bytes_s),
        notes=notes,
    )


def _deep_idle(terms: Terms) -> str:
    if not terms.card.memory_range_mhz:
        return "none, because this card takes no memory lock while it runs"
    if terms.lever is not Lever.LOCKED_CLOCKS:
        return "none, because it needs the lever locked_clocks"
    lowers = "the memory clock from {1} to {0} MHz".format(*terms.card.memory_range_mhz)
    if math.isinf(terms.deep_idle_after_s):
        return f"off; `deep_idle_after` would lower {lowers}"
    if terms.latency_sensitive:
        return "off, because the card is latency_sensitive"
    return f"after {format_wait(terms.deep_idle_after_s)}, it lowers {lowers}"


def _gpu_obstacles(terms: Terms, sample: Sample) -> Iterator[str]:
    if not terms.card.levers:
        yield f"{terms.card.no_lever_reason}, so it can only be observed."
        return
    if terms.lever is Lever.NONE:
        yield f"{terms.hold or 'its lever is set to none'}. Change `lever` under `gpus` in the configuration."
    if terms.lever is Lever.POWER_LIMIT and terms.policy is PolicyName.ADAPTIVE:
        lacking = terms.card.no_lever_reason and f", and {terms.card.no_lever_reason}"
        yield (
            f"its lever is the power limit, which the adaptive policy cannot use{lacking}. "
            "Give it `policy: fixed` or `mode: observe`."
        )
    if sample.util_gpu_pct is None:
        yield "it gives no usable utilization, so its work cannot be classified. Compare with `nvidia-smi`."


def _node_obstacles(config: Config, cards: Sequence[Card]) -> Iterator[str]:
    effective = (OWN_PROCESS / "status").read_text().partition("CapEff:")[2].split()[0]
    if not int(effective, 16) >> CAP_SYS_ADMIN & 1:
        fix = "Run as root." if os.geteuid() else "Grant it to this container or service."
        yield f"this process lacks CAP_SYS_ADMIN, without which the driver refuses every setting. {fix}"
    elif (uid_map := OWN_PROCESS / "uid_map").exists() and EVERY_UID not in uid_map.read_text().split():
        yield "the driver refuses settings from a user namespace. Turn PrivateUsers off, or run on the host."

    yield from (note for note, likely_slip in unmatched(config, cards).items() if likely_slip)

    directory = runtime_dir()
    # The directory may not exist yet, so the nearest one that does must be writable.
    if not os.access(
        next(each for each in (directory, *directory.parents) if os.path.lexists(each)), os.W_OK
    ):
        yield f"the journal cannot be written in {directory}. Make it writable, or set DVFSD_RUNTIME_DIR."
    try:
        if orphans := Journal(directory).orphans():
            yield f"an earlier run left settings on {', '.join(sorted(orphans))}. Run `dvfsd restore`."
        check_power_budgets(config, cards)
    except DvfsdError as error:
        yield str(error)


def _server_problems(config: Config) -> Iterator[str]:
    servers = [entry.server for entry in servers_here(config)]
    readers = (Reader(server, HttpSource(server, Identifier(), Owners())) for server in servers)
    scrapes = [partial(reader.read, 0.0, Demand()) for reader in readers]
    for server, reading in zip(servers, each_in_time(scrapes, SILENT_S), strict=True):
        if problem := STUCK if isinstance(reading, DvfsdError) else reading.problem:
            yield without_target(server, problem)


def _ask_daemon() -> tuple[tuple[str, ...] | None, set[str]]:
    """Its problems, or None if none runs, and the GPUs whose driver has refused it a memory lock."""
    try:
        status = request(StatusRequest(), Status, simulated=False)
    except NoDaemonError:
        return None, set()
    except DvfsdError as error:
        return (str(error),), set()
    down = (f"GPU {gpu.index}: {gpu.reason}" for gpu in status.gpus if not gpu.up)
    refused = {gpu.uuid for gpu in status.gpus if gpu.uuid and gpu.memory_lock_refused}
    return (*status.problems, *down), refused
