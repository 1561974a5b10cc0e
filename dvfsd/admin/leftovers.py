"""Settings that slow a card and that no journal lists, as after a crash whose journal was then deleted.

Nothing says whose they are, so they are only named, and are reset only when the operator asks.

The journal is the record on disk of each lever (a control of the driver's, such as the power limit) that
dvfsd has moved.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from dvfsd.actuator import levers
from dvfsd.actuator.journal import Journal
from dvfsd.actuator.owner import LOADED_BUSY_SHARE, may_be_locked, normal_mhz
from dvfsd.actuator.restore import CONNECT_DEADLINE_S, DEADLINE_S, Restored, reset_lever
from dvfsd.base.deadline import each_in_time
from dvfsd.base.errors import DvfsdError, GpuError, InputError
from dvfsd.daemon.control.client import held, runtime_dirs
from dvfsd.gpu.protocol import Controls, Driver, Gpu
from dvfsd.gpu.records import FULL_SPEED, Card, Counter, Lever
from dvfsd.sampler.sampler import POLL_S, Sampler

STEADY_POLLS = 5  # A card whose clock is falling to idle stays at no one clock for this many polls.


def unlisted_settings(gpu: Gpu, controls: Controls) -> dict[Lever, str]:
    """For each lever that is lowered but in no journal, a sentence on what was seen and how to lift it."""
    card = gpu.card
    listed = _journalled(card)
    seen = dict(_lowered(gpu, controls))
    listed |= _journalled(card)  # A daemon may have set or lifted a cap while the card was being read.
    if Lever.APPLICATION_CLOCKS in seen.keys() | listed:
        seen.pop(Lever.LOCKED_CLOCKS, None)  # The application clocks explain the low clock.
    return {
        lever: f"{clause}, and no journal lists that. Unless it is your site's own setting, "
        f"lift it with `dvfsd restore --reset {lever.value} {card.index}`."
        for lever, clause in seen.items()
        if lever not in listed
    }


def reset_cards(driver: Driver, journal: Journal, lever: Lever, names: Sequence[str]) -> Restored:
    """Put one lever of the named GPUs, or of all, at the driver's default.

    A running daemon is first asked to lend each GPU, which means to leave its settings to this process.
    """
    [count] = each_in_time([driver.connect], CONNECT_DEADLINE_S)
    if isinstance(count, DvfsdError):
        raise count
    uuids = each_in_time([partial(driver.uuid, index) for index in range(count)], DEADLINE_S)
    known = {name.casefold(): i for i, uuid in enumerate(uuids) for name in (str(i), str(uuid))}
    if unknown := [name for name in names if name.casefold() not in known]:
        raise InputError(f"there is no GPU {unknown[0]!r}. Give a UUID or an index from `dvfsd doctor`.")
    restored, failed = [], {}
    for index in sorted({known[name.casefold()] for name in names} or range(count)):
        if isinstance(uuid := uuids[index], DvfsdError):
            failed[f"GPU {index}"] = str(uuid)
            continue
        try:
            with held([uuid], "dvfsd restore", lend=True, simulated=False), journal.claim(uuid):
                [error] = each_in_time(
                    [partial(reset_lever, driver, journal, index, uuid, lever)], DEADLINE_S
                )
            if error:
                raise error
            restored.append(uuid)
        except DvfsdError as problem:
            failed[uuid] = str(problem)
    return Restored(tuple(restored), failed)


def _journalled(card: Card) -> set[Lever]:
    listed: set[Lever] = set()
    for directory in runtime_dirs(simulated=False):
        with suppress(DvfsdError):  # `dvfsd doctor` has a separate check for an unreadable journal.
            listed.update(entry.lever for entry in Journal(directory).entries() if entry.uuid == card.uuid)
    return listed


def _lowered(gpu: Gpu, controls: Controls) -> Iterator[tuple[Lever, str]]:
    card = gpu.card
    if Lever.LOCKED_CLOCKS in card.levers:
        if lock := levers.foreign_lock(controls, card, None):
            yield Lever.LOCKED_CLOCKS, "its clock is locked between {} and {} MHz".format(*lock)
        elif mhz := _held_clock_mhz(gpu):
            yield Lever.LOCKED_CLOCKS, f"its clock stays at {mhz} MHz, as under a lock"
    if card.memory_range_mhz and (mhz := _slow_memory_mhz(gpu)):
        yield Lever.MEMORY_LOCK, f"its memory stays at {mhz} MHz under load, as under a lock"
    with suppress(GpuError):
        if Lever.APPLICATION_CLOCKS in card.levers and card.default_sm_mhz:
            _, mhz = controls.application_clocks_mhz()
            # Any other than the default is a ceiling, since it turns boosting off.
            if mhz != card.default_sm_mhz and mhz < (card.max_sm_mhz or 0):
                yield Lever.APPLICATION_CLOCKS, f"its application clock is set to {mhz} MHz"
    with suppress(GpuError):
        default_w = card.default_power_limit_w
        if Lever.POWER_LIMIT in card.levers and default_w and (set_w := controls.power_limit_w()) < default_w:
            yield Lever.POWER_LIMIT, f"its power limit is {set_w:g} W where the default is {default_w:g} W"


def _held_clock_mhz(gpu: Gpu) -> int | None:
    """The clock at which the card stays, if that is too low for a card that nothing restrains."""
    sampler, clocks_mhz = Sampler(gpu, lambda pid: None), set()
    for poll in range(STEADY_POLLS):
        time.sleep(POLL_S if poll else 0)
        seen = sampler.poll(time.monotonic(), FULL_SPEED)
        clocks_mhz.add(seen.sm_mhz)
        if len(clocks_mhz) > 1 or not may_be_locked(gpu.card, normal_mhz(gpu.card), seen):
            return None
    return clocks_mhz.pop()


def _slow_memory_mhz(gpu: Gpu) -> int | None:
    """A lock on the memory shows only under load, since an idle card may lower that clock by itself."""
    for poll in range(STEADY_POLLS):
        time.sleep(POLL_S if poll else 0)
        sample = gpu.read({Counter.UTILIZATION, Counter.CLOCKS})
        if (sample.util_gpu_pct or 0) < 100 * LOADED_BUSY_SHARE or gpu.card.is_full_memory_clock(
            sample.mem_mhz
        ):
            return None
    return sample.mem_mhz
