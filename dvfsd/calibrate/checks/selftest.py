"""Confirming, with no work to run, that a card follows its lever and comes back."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.actuator import levers
from dvfsd.actuator.actuator import Actuator
from dvfsd.actuator.journal import Journal
from dvfsd.actuator.owner import CLOCK_TOLERANCE
from dvfsd.calibrate.experiment import Experiment, Interrupted
from dvfsd.calibrate.gpus import occupant
from dvfsd.calibrate.kernels.catalogue import Rig
from dvfsd.config.matching import lever_of
from dvfsd.config.schema import Config
from dvfsd.errors import DvfsdError, GpuError
from dvfsd.gpu.protocol import Gpu
from dvfsd.records import Card, Counter, Lever, Setting

# Of the top clock: well above where an empty card rests. One clock could be met by chance, so there are two.
PIN_SHARES = (0.5, 0.65)
FOLLOW_S = 3.0  # A clock follows in well under a second.
LEAVE_S = 20.0  # A GeForce card may take many seconds to wind down.
POLL_S = 0.1


class Outcome(Struct, frozen=True):
    index: int
    uuid: str
    name: str
    lever: Lever
    result: Literal["passed", "failed", "skipped"]
    detail: str


def check_gpu(experiment: Experiment, rig: Rig, gpu: Gpu, config: Config) -> Outcome:
    """A daemon that will not lend the card says nothing about the card, so that error is raised."""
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
            return outcome("passed", _check_lever(rig, gpu, experiment.journal, lever))
        except Interrupted:
            raise
        except DvfsdError as error:
            return outcome("failed", str(error))


def _check_lever(rig: Rig, gpu: Gpu, journal: Journal, lever: Lever) -> str:
    """Say what was confirmed, or raise DvfsdError. Either way the lever is put back."""
    if lever is Lever.LOCKED_CLOCKS:
        return _check_lock(rig, gpu, journal)
    return _check_readable(rig, gpu.card, journal, lever)


def _check_lock(rig: Rig, gpu: Gpu, journal: Journal) -> str:
    """An empty card rests below any cap. So it is pinned, by the same call, and must rise to the pin."""
    card = gpu.card
    pins_mhz = [_clock_near(card, share * (card.max_sm_mhz or 0)) for share in PIN_SHARES]
    for pin_mhz in pins_mhz:
        # A lock runs from the card's lowest clock to the cap, so a card with one clock is pinned.
        pinned = replace(card, clocks_mhz=(pin_mhz,))
        with Actuator(pinned, rig.driver.controls(card.index), journal, Lever.LOCKED_CLOCKS) as actuator:
            actuator.apply(Setting(cap_mhz=pin_mhz))
            if not _await_clock(rig, gpu, pin_mhz, FOLLOW_S, arrive=True):
                raise DvfsdError(
                    f"the driver accepted a lock at {pin_mhz} MHz, but the clock did not follow. "
                    "Stop whatever else sets it, or leave this GPU in observe mode."
                )
    if not _await_clock(rig, gpu, pins_mhz[-1], LEAVE_S, arrive=False):
        raise DvfsdError(
            f"the driver accepted the reset, but the clock stayed at {pins_mhz[-1]} MHz. "
            f"Run `nvidia-smi -i {card.index} --reset-gpu-clocks`."
        )
    return f"its clock went to {pins_mhz[0]} MHz, to {pins_mhz[1]} MHz, and back."


def _check_readable(rig: Rig, card: Card, journal: Journal, lever: Lever) -> str:
    """These levers show in the clock only under load, but the driver reports where they stand."""
    controls = rig.driver.controls(card.index)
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
        if not _await(rig, lambda: levers.read(controls, lever) == wanted, FOLLOW_S):
            raise DvfsdError(
                f"the driver accepted {shown}, but reports another value. Stop whatever else sets it."
            )
    if not _await(rig, lambda: levers.read(controls, lever) == found, FOLLOW_S):
        raise DvfsdError("its lever is not back where it was found. Check it with `nvidia-smi -q`.")
    return f"the driver reported {shown}, then the value that was found."


def _clock_near(card: Card, wanted_mhz: float) -> int:
    return min(card.clocks_mhz, key=lambda mhz: abs(mhz - wanted_mhz), default=round(wanted_mhz))


def _await_clock(rig: Rig, gpu: Gpu, pin_mhz: int, seconds: float, *, arrive: bool) -> bool:
    def as_expected() -> bool:
        sm_mhz = gpu.read({Counter.CLOCKS}).sm_mhz
        return sm_mhz is not None and (abs(sm_mhz - pin_mhz) <= CLOCK_TOLERANCE * pin_mhz) == arrive

    return _await(rig, as_expected, seconds)


def _await(rig: Rig, condition: Callable[[], bool], seconds: float) -> bool:
    for _ in range(round(seconds / POLL_S)):
        rig.sleep(POLL_S)
        if condition():
            return True
    return False
