"""Reading a card's counters through NVML.

Cards and drivers differ in which NVML functions (getters) they support. Each getter is tried once, when the
card is opened, and only those that work are called at later polls.
"""

from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import pynvml as nv
from msgspec.structs import replace

from dvfsd.gpu.nvml import facts, rates
from dvfsd.gpu.nvml.calls import Device, Handle, field_values, first_usable, raise_if_gone, usable
from dvfsd.gpu.nvml.describe import describe
from dvfsd.gpu.nvml.power_features import PowerFeaturesReader
from dvfsd.gpu.nvml.processes import UseReader, process_reader, use_pct
from dvfsd.gpu.records import Card, Counter, Link, Sample, Traffic

Reader = Callable[[], Mapping[str, Any]]  # A reader gives some of a Sample's fields, by name.
Getter = Callable[[Handle], Any]


class NvmlGpu:
    def __init__(self, device: Device, driver_version: str) -> None:
        self._device = device
        card = describe(device.index, device.handle)
        self._readers = [*_single_readers(device.handle, card), *_compound_readers(device.handle, card)]
        self.card = replace(card, counters=frozenset(counter for counter, _ in self._readers))
        # The power features have no counter of their own, and are read whenever the power limit is.
        if card.architecture not in facts.BEFORE_BLACKWELL:
            self._readers.append((Counter.POWER_LIMIT, PowerFeaturesReader(device.handle, driver_version)))

    def read(self, counters: Set[Counter]) -> Sample:
        fields: dict[str, Any] = {}
        with self._device.calling("read") as handle:
            for counter, reader in self._readers:
                if counter in counters:
                    try:
                        fields.update(reader())
                    except nv.NVMLError as error:
                        raise_if_gone(handle, error)
        return Sample(**fields)


def _power_w(handle: Handle) -> float:
    return float(nv.nvmlDeviceGetPowerUsage(handle) / 1000)


def _instant_power_w(handle: Handle) -> float:
    return field_values(handle, nv.NVML_FI_DEV_POWER_INSTANT)[0] / 1000


def _energy_j(handle: Handle) -> float:
    return float(nv.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000)


def _enforced_limit_w(handle: Handle) -> float:
    return float(nv.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000)


def _requested_limit_w(handle: Handle) -> float:
    return float(nv.nvmlDeviceGetPowerManagementLimit(handle) / 1000)


def _pcie(handle: Handle) -> Traffic:
    tx_kb_s = nv.nvmlDeviceGetPcieThroughput(handle, nv.NVML_PCIE_UTIL_TX_BYTES)
    rx_kb_s = nv.nvmlDeviceGetPcieThroughput(handle, nv.NVML_PCIE_UTIL_RX_BYTES)
    return Traffic(tx_kb_s * 1e3, rx_kb_s * 1e3)


# This gives the counter and the getters for each field of a Sample. A card is read by the first getter that
# its driver has.
GETTERS: dict[str, tuple[Counter, list[Getter]]] = {
    "sm_mhz": (Counter.CLOCKS, [lambda handle: nv.nvmlDeviceGetClockInfo(handle, nv.NVML_CLOCK_SM)]),
    "mem_mhz": (Counter.CLOCKS, [lambda handle: nv.nvmlDeviceGetClockInfo(handle, nv.NVML_CLOCK_MEM)]),
    "power_w": (Counter.POWER, [_power_w]),
    "power_instant_w": (Counter.POWER, [_instant_power_w]),
    "energy_j": (Counter.ENERGY, [_energy_j]),
    "power_limit_w": (Counter.POWER_LIMIT, [_enforced_limit_w, _requested_limit_w]),
    "requested_limit_w": (Counter.POWER_LIMIT, [_requested_limit_w]),
    "pcie": (Counter.PCIE, [_pcie]),
    "temp_c": (
        Counter.TEMPERATURE,
        [
            lambda handle: nv.nvmlDeviceGetTemperatureV(handle, nv.NVML_TEMPERATURE_GPU),
            lambda handle: nv.nvmlDeviceGetTemperature(handle, nv.NVML_TEMPERATURE_GPU),
        ],
    ),
    "event_reasons": (
        Counter.EVENT_REASONS,
        [nv.nvmlDeviceGetCurrentClocksEventReasons, nv.nvmlDeviceGetCurrentClocksThrottleReasons],
    ),
}


def _single_readers(handle: Handle, card: Card) -> Iterator[tuple[Counter, Reader]]:
    for field, (counter, getters) in GETTERS.items():
        # A Grace Hopper module's energy counter includes its CPU, so it is left out, and the power reading is
        # integrated instead. Such a module is known by its C2C (chip-to-chip) link to the CPU.
        if counter is Counter.ENERGY and Link.C2C in card.link_capacity_bytes_s:
            continue
        if getter := first_usable(handle, *getters):
            yield counter, _as_field(field, getter)


def _as_field(field: str, getter: Callable[[], object]) -> Reader:
    return lambda: {field: getter()}


def _compound_readers(handle: Handle, card: Card) -> Iterator[tuple[Counter, Reader]]:
    """The readers that fill several fields, combine several getters, or keep state between polls."""
    links = card.link_capacity_bytes_s.keys()
    if utilization := first_usable(handle, _utilization):
        yield Counter.UTILIZATION, utilization
    if processes := process_reader(handle):
        yield Counter.PROCESSES, processes
        if usable(handle, use_pct):
            yield Counter.PROCESS_USE, UseReader(handle, processes)
    if engines := usable(handle, nv.nvmlDeviceGetDisplayActive, _encoder_pct, _decoder_pct):
        yield Counter.MEDIA, lambda: {"media_active": any(engine() for engine in engines)}
    if Link.NVLINK in links and usable(handle, rates.nvlink_kib):
        yield Counter.NVLINK, rates.NvlinkReader(handle)
    if usable(handle, rates.require_gpm):  # GPM is the set of fine counters on Hopper and later cards.
        yield Counter.GPM, rates.GpmReader(handle, links | {Link.PCIE})


def _utilization(handle: Handle) -> dict[str, int]:
    rates = nv.nvmlDeviceGetUtilizationRates(handle)
    return {"util_gpu_pct": rates.gpu, "util_mem_pct": rates.memory}


def _encoder_pct(handle: Handle) -> int:
    return int(nv.nvmlDeviceGetEncoderUtilization(handle)[0])


def _decoder_pct(handle: Handle) -> int:
    return int(nv.nvmlDeviceGetDecoderUtilization(handle)[0])
