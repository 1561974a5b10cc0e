"""What a card is, from whichever getters its driver has. A missing one costs only its own fact."""

import pynvml as nv

from dvfsd.gpu.nvml import facts
from dvfsd.gpu.nvml.calls import Handle, fact, field_values
from dvfsd.gpu.records import Card, Link


def describe(index: int, handle: Handle) -> Card:
    uuid = nv.nvmlDeviceGetUUID(handle)
    architecture = fact(nv.nvmlDeviceGetArchitecture, handle)
    board_id = fact(nv.nvmlDeviceGetBoardId, handle)
    pci = fact(nv.nvmlDeviceGetPciInfo, handle)
    pcie_gen = fact(nv.nvmlDeviceGetMaxPcieLinkGeneration, handle)  # An idle link shifts down from this.
    pcie_width = fact(nv.nvmlDeviceGetMaxPcieLinkWidth, handle)
    min_mw, max_mw = fact(nv.nvmlDeviceGetPowerManagementLimitConstraints, handle) or (0, 0)
    default_mw = fact(nv.nvmlDeviceGetPowerManagementDefaultLimit, handle) or 0
    mig_mode, _pending = fact(nv.nvmlDeviceGetMigMode, handle) or (0, 0)
    shared = facts.sharing(bool(mig_mode), fact(nv.nvmlDeviceGetVirtualizationMode, handle))
    # Listing the clocks has crashed a card's firmware, so they are not listed for a shared card (MIG or
    # vGPU), which takes no cap anyway.
    memory_mhz = () if shared else fact(nv.nvmlDeviceGetSupportedMemoryClocks, handle) or ()
    clocks_mhz = _supported_clocks_mhz(handle, max(memory_mhz)) if memory_mhz else ()
    max_mhz = fact(nv.nvmlDeviceGetMaxClockInfo, handle, nv.NVML_CLOCK_SM) or None
    boost_mhz = fact(nv.nvmlDeviceGetMaxCustomerBoostClock, handle, nv.NVML_CLOCK_GRAPHICS)
    application_mhz = fact(nv.nvmlDeviceGetApplicationsClock, handle, nv.NVML_CLOCK_GRAPHICS)
    levers, no_lever_reason = facts.expected_levers(
        facts.LeverFacts(
            architecture=architecture,
            brand=fact(nv.nvmlDeviceGetBrand, handle),
            sharing=shared,
            lists_clocks=bool(clocks_mhz),
            reads_application_clocks=bool(application_mhz),
            power_limit_adjustable=min_mw < max_mw,
        )
    )
    return Card(
        uuid=uuid,
        index=index,
        name=fact(nv.nvmlDeviceGetName, handle) or "unknown",
        architecture=facts.ARCHITECTURES.get(architecture or 0, "unknown"),
        board="" if board_id is None else hex(board_id),
        alone_on_board=fact(nv.nvmlDeviceGetMultiGpuBoard, handle) == 0,
        pci_bus_id=pci.busId if pci else "",
        minor_number=fact(nv.nvmlDeviceGetMinorNumber, handle),
        mig=bool(mig_mode),
        clocks_mhz=clocks_mhz,
        max_sm_mhz=max_mhz,
        default_sm_mhz=fact(nv.nvmlDeviceGetDefaultApplicationsClock, handle, nv.NVML_CLOCK_GRAPHICS) or None,
        boost_sm_mhz=facts.boost_mhz(architecture, boost_mhz, max_mhz),
        min_power_limit_w=min_mw / 1000 or None,
        max_power_limit_w=max_mw / 1000 or None,
        default_power_limit_w=default_mw / 1000 or None,
        pcie_gen=pcie_gen,
        pcie_width=pcie_width,
        link_capacity_bytes_s=_link_capacities(handle, facts.pcie_capacity_bytes_s(pcie_gen, pcie_width)),
        levers=levers,
        no_lever_reason=no_lever_reason,
        memory_range_mhz=facts.lockable_memory_mhz(architecture, memory_mhz),
    )


def _supported_clocks_mhz(handle: Handle, top_memory_mhz: int) -> tuple[int, ...]:
    """The SM clocks that go with the top memory clock, at which a busy card runs."""
    return tuple(sorted(set(fact(nv.nvmlDeviceGetSupportedGraphicsClocks, handle, top_memory_mhz) or ())))


def _link_capacities(handle: Handle, pcie_bytes_s: float) -> dict[Link, float]:
    states = (fact(nv.nvmlDeviceGetNvLinkState, handle, link) for link in range(nv.NVML_NVLINK_MAX_LINKS))
    [nvlink_mb_s] = fact(field_values, handle, nv.NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON) or [0.0]
    c2c_fields = (nv.NVML_FI_DEV_C2C_LINK_COUNT, nv.NVML_FI_DEV_C2C_LINK_GET_MAX_BW)
    c2c_links, c2c_mb_s = fact(field_values, handle, *c2c_fields) or (0, 0)
    capacities = {
        Link.PCIE: pcie_bytes_s,
        Link.NVLINK: facts.nvlink_capacity_bytes_s(
            [bool(up) for up in states if up is not None], nvlink_mb_s
        ),
        Link.C2C: c2c_links * c2c_mb_s * 1e6,
    }
    return {link: capacity for link, capacity in capacities.items() if capacity}
