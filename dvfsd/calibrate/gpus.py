"""Choosing GPUs for an experiment, and telling whether anyone else is using them."""

from collections.abc import Sequence
from contextlib import suppress

from dvfsd.config.matching import for_card
from dvfsd.config.schema import Config
from dvfsd.config.values import quoted
from dvfsd.errors import DvfsdError, GpuError, InputError
from dvfsd.gpu.protocol import Driver, Gpu
from dvfsd.records import Card, Counter, Lever


def select_gpus(driver: Driver, wanted: Sequence[str]) -> list[Gpu]:
    """Those with these indices or UUIDs, or else all that answer."""
    gpus = []
    for index in range(driver.connect()):
        with suppress(GpuError):
            gpus.append(driver.open(index))
    if not gpus:
        raise DvfsdError("no GPU answers. See `dvfsd doctor`.")
    by_name = {name: gpu for gpu in gpus for name in (str(gpu.card.index), gpu.card.uuid.lower())}
    names = [name.strip().lower() for listed in wanted for name in listed.split(",")]
    for name in names:
        if name not in by_name:
            indices = ", ".join(str(gpu.card.index) for gpu in gpus)
            raise InputError(f"no GPU {quoted(name)} answers. Give a UUID, or one of: {indices}.")
    return [gpu for gpu in gpus if not names or any(by_name[name] is gpu for name in names)]


def occupant(gpu: Gpu) -> str:
    """A clause on why the GPU cannot be taken for empty, or nothing if it can."""
    sample = gpu.read({Counter.PROCESSES, Counter.UTILIZATION, Counter.MEDIA})
    if sample.pids:
        return f"it is in use by process {', '.join(map(str, sample.pids))}"
    if sample.util_gpu_pct or sample.media_active:
        return "it is in use by a display, or by a process that is hidden from here"
    return "its processes cannot be listed" if sample.pids is None else ""


def lever_of(card: Card, config: Config) -> Lever:
    """The one that the daemon would use."""
    lever = for_card(config, card).lever or next(iter(card.levers), Lever.NONE)
    return lever if lever in card.levers else Lever.NONE
