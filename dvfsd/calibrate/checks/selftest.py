"""Confirming that a cap takes effect on an unused card and can be undone, under load where possible.

A lever is the driver's control that imposes the cap: locked clocks, application clocks or the power limit. A
pin is a lock whose minimum and maximum are the same clock.

The actuator applies settings and undoes them on exit. It first records each in the journal, so that it can be
undone after a crash. A rig is the node under test, with its driver and its source of time.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.actuator import levers
from dvfsd.actuator.actuator import Actuator, ForeignLock
from dvfsd.actuator.journal import Journal
from dvfsd.actuator.owner import CLOCK_TOLERANCE, LOADED_BUSY_SHARE, may_be_locked, normal_mhz
from dvfsd.base.errors import DvfsdError, GpuError
from dvfsd.calibrate.checks.memory_lock import check_memory_lock
from dvfsd.calibrate.experiment import Experiment, Interrupted
from dvfsd.calibrate.kernels.catalogue import KERNELS, kernels_named
from dvfsd.calibrate.measuring import polls
from dvfsd.calibrate.meter import Meter
from dvfsd.calibrate.occupancy import occupant
from dvfsd.calibrate.rig import Rig
from dvfsd.config.matching import lever_of
from dvfsd.config.schema import Config
from dvfsd.gpu.protocol import Gpu
from dvfsd.gpu.records import Card, Counter, Lever, Setting
from dvfsd.sampler.records import Observation

# The clocks to test, as shares of the top one. Both are well above where an empty card rests, and there are
# two because a card could be at one of them by chance.
PIN_SHARES = (0.5, 0.65)
FOLLOW_S = 6.0  # The clock must follow a setting in this time. Some cards are reported to take 4 s.
LEAVE_S = 20.0  # The clock must leave a pin in this time. A GeForce card may take many seconds.
[LOAD] = kernels_named(["stream"], KERNELS)  # Every card runs it, and few reach their power limit on it.


class Outcome(Struct, frozen=True):
    index: int
    uuid: str
    name: str
    lever: Lever
    result: Literal["passed", "failed", "skipped"]
    detail: str
    under_load: bool = False


class _MayBeLocked(DvfsdError):
    pass


def check_gpu(experiment: Experiment, rig: Rig, gpu: Gpu, config: Config) -> Outcome:
    """Test one GPU, borrowing it from any running daemon. A refusal to lend raises, and fails no card."""
    card, lever = gpu.card, lever_of(gpu.card, config)
    outcome = partial(Outcome, card.index, card.uuid, card.name, lever)
    if lever is Lever.NONE:
        return outcome("skipped", f"it has no lever ({card.no_lever_reason or 'see `dvfsd doctor`'}).")
    try:
        if why := occupant(gpu):
            return outcome("skipped", f"{why}.")
    except GpuError as error:
        return outcome("failed", str(error))
    with experiment.borrow([card], "dvfsd selftest"):
        try:
            return outcome("passed", *_check_lever(rig, gpu, experiment.journal, lever))
        except Interrupted:
            raise
        except (_MayBeLocked, ForeignLock) as error:
            return outcome("skipped", str(error))
        except DvfsdError as error:
            return outcome("failed", str(error))


def _check_lever(rig: Rig, gpu: Gpu, journal: Journal, lever: Lever) -> tuple[str, bool]:
    """Say what was confirmed and whether under load, or raise DvfsdError. The lever is always put back."""
    if lever is Lever.POWER_LIMIT:
        return _check_readable(rig, gpu, journal, lever), False
    with ExitStack() as stack:
        try:
            runner = rig.runner(gpu.card)
            stack.callback(runner.stop)
            runner.start(LOAD)
        except DvfsdError as error:
            no_load = error
        else:
            ceiling = _check_ceiling(rig, gpu, journal, lever)
            memory = check_memory_lock(rig, gpu, journal) if lever is Lever.LOCKED_CLOCKS else ""
            return f"{ceiling} {memory}".rstrip(), True
    if lever is Lever.LOCKED_CLOCKS:
        confirmed = _check_empty_lock(rig, gpu, journal)
    else:
        confirmed = _check_readable(rig, gpu, journal, lever)
    return f"{confirmed} That a cap holds under load is not proved, since {no_load}", False


def _check_ceiling(rig: Rig, gpu: Gpu, journal: Journal, lever: Lever) -> str:
    """Cap a busy card as control mode does, and see its clock fall and rise again."""
    card = gpu.card
    if not _await(rig, gpu, lambda seen: _loaded_mhz(seen) > 0, FOLLOW_S):
        raise DvfsdError("the test kernel runs, but the card does not read as busy. See `dvfsd doctor`.")
    _require_no_lock(rig, gpu, lever)
    free_mhz = gpu.read({Counter.CLOCKS}).sm_mhz or 0
    with Actuator(card, rig.driver.controls(card.index), journal, lever) as actuator:
        actuator.apply(Setting(cap_mhz=round(PIN_SHARES[-1] * free_mhz)))
        cap_mhz = actuator.setting.cap_mhz
        if cap_mhz is None or _is_near(free_mhz, cap_mhz):
            raise DvfsdError(f"it runs at {free_mhz} MHz, which leaves no room for a cap. Raise its clock.")
        if not _await(rig, gpu, lambda seen: _is_near(_loaded_mhz(seen), cap_mhz), FOLLOW_S):
            raise _not_followed(cap_mhz)
    if not _await(rig, gpu, lambda seen: _loaded_mhz(seen) > cap_mhz * (1 + CLOCK_TOLERANCE), FOLLOW_S):
        raise _not_released(card, cap_mhz)
    return f"under load, its clock came down from {free_mhz} MHz to a cap of {cap_mhz} MHz, and rose again."


def _check_empty_lock(rig: Rig, gpu: Gpu, journal: Journal) -> str:
    """Test locked clocks with no load. An idle card rests below any cap, so its clock is also pinned."""
    card, controls = gpu.card, rig.driver.controls(gpu.card.index)
    _require_no_lock(rig, gpu, Lever.LOCKED_CLOCKS)
    pins_mhz = [_clock_near(card, share * (card.max_sm_mhz or 0)) for share in PIN_SHARES]
    with Actuator(card, controls, journal, Lever.LOCKED_CLOCKS) as actuator:
        actuator.apply(Setting(cap_mhz=pins_mhz[-1]))
    for pin_mhz in pins_mhz:
        # The actuator locks from the card's lowest clock to the cap, so listing only one clock makes a pin.
        pinned = replace(card, clocks_mhz=(pin_mhz,))
        with Actuator(pinned, controls, journal, Lever.LOCKED_CLOCKS) as actuator:
            actuator.apply(Setting(cap_mhz=pin_mhz))
            if not _await_clock(rig, gpu, pin_mhz, FOLLOW_S, arrive=True):
                raise _not_followed(pin_mhz)
    if not _await_clock(rig, gpu, pins_mhz[-1], LEAVE_S, arrive=False):
        raise _not_released(card, pins_mhz[-1])
    pinned_at = (
        f"the driver accepted a cap, and its clock followed pins at {pins_mhz[0]} and {pins_mhz[1]} MHz."
    )
    return f"{pinned_at} {check_memory_lock(rig, gpu, journal, pins_mhz[-1])}".rstrip()


def _require_no_lock(rig: Rig, gpu: Gpu, lever: Lever) -> None:
    """Refuse a card that may have the site's own lock, since the test's reset would erase it.

    Application clocks need no such check, because they are put back as they were found.
    """
    card = gpu.card

    def unlocked(seen: Observation) -> bool:
        return not may_be_locked(card, normal_mhz(card), seen)

    if lever is Lever.LOCKED_CLOCKS and not _await(rig, gpu, unlocked, FOLLOW_S):
        raise _MayBeLocked(
            f"its clock stays at {gpu.read({Counter.CLOCKS}).sm_mhz} MHz, as under a lock that the test "
            f"would erase. If that is not wanted, run `nvidia-smi -i {card.index} --reset-gpu-clocks`."
        )


def _not_followed(mhz: int) -> DvfsdError:
    return DvfsdError(
        f"the driver accepted {mhz} MHz, but the clock did not follow. "
        "Stop whatever else sets it, or leave this GPU in observe mode."
    )


def _not_released(card: Card, mhz: int) -> DvfsdError:
    return DvfsdError(
        f"the driver accepted the reset, but the clock stayed at {mhz} MHz. "
        f"Run `nvidia-smi -i {card.index} --reset-gpu-clocks`."
    )


def _check_readable(rig: Rig, gpu: Gpu, journal: Journal, lever: Lever) -> str:
    """Set a power limit or application clocks, and read the value back from the driver.

    These levers show in the clock only under load.
    """
    card, controls = gpu.card, rig.driver.controls(gpu.card.index)
    found = levers.read(controls, lever)
    if lever is Lever.POWER_LIMIT:
        setting = Setting(power_limit_w=PIN_SHARES[-1] * controls.power_limit_w())
    else:
        setting = Setting(cap_mhz=round(PIN_SHARES[-1] * found[-1]))
    wanted = levers.choose(card, lever, setting.power_limit_w or setting.cap_mhz or 0, found)
    if wanted == found:
        raise DvfsdError("its lever already stands at its lowest, so dvfsd has no room to move it. Raise it.")
    shown = f"{wanted[0] / 1000:g} W" if lever is Lever.POWER_LIMIT else f"{wanted[-1]} MHz"
    with Actuator(card, controls, journal, lever) as actuator:
        actuator.apply(setting)
        if not _await(rig, gpu, lambda _: levers.read(controls, lever) == wanted, FOLLOW_S):
            raise DvfsdError(
                f"the driver accepted {shown}, but reports another value. Stop whatever else sets it."
            )
    if not _await(rig, gpu, lambda _: levers.read(controls, lever) == found, FOLLOW_S):
        raise DvfsdError("its lever is not back where it was found. Check it with `nvidia-smi -q`.")
    return f"the driver reported {shown}, then the value that was found."


def _clock_near(card: Card, wanted_mhz: float) -> int:
    return min(card.clocks_mhz, key=lambda mhz: abs(mhz - wanted_mhz), default=round(wanted_mhz))


def _is_near(sm_mhz: int, wanted_mhz: int) -> bool:
    return abs(sm_mhz - wanted_mhz) <= CLOCK_TOLERANCE * wanted_mhz


def _loaded_mhz(seen: Observation) -> int:
    """Zero unless the card is busy, since an idle one lowers its clock by itself."""
    return (seen.sm_mhz or 0) if (seen.busy_share or 0) >= LOADED_BUSY_SHARE else 0


def _await_clock(rig: Rig, gpu: Gpu, pin_mhz: int, seconds: float, *, arrive: bool) -> bool:
    """Whether the clock arrives at the pin in time or, without `arrive`, leaves it."""

    def as_expected(seen: Observation) -> bool:
        return seen.sm_mhz is not None and _is_near(seen.sm_mhz, pin_mhz) == arrive

    return _await(rig, gpu, as_expected, seconds)


def _await(rig: Rig, gpu: Gpu, condition: Callable[[Observation], bool], seconds: float) -> bool:
    """Whether some observation of the GPU meets the condition in time."""
    meter = Meter(gpu, rig)
    return any(condition(meter.observations[-1]) for _ in polls(rig, [meter], seconds))
