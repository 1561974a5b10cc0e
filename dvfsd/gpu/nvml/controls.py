"""Every NVML call that changes a GPU, with the reads that its undo needs."""

import re

import pynvml as nv

from dvfsd.gpu.nvml.calls import Device, fact


class NvmlControls:
    def __init__(self, device: Device) -> None:
        self._calling = device.calling

    def lock_clocks(self, min_mhz: int, max_mhz: int) -> None:
        with self._calling("lock the clocks of") as handle:
            nv.nvmlDeviceSetGpuLockedClocks(handle, min_mhz, max_mhz)

    def unlock_clocks(self) -> None:
        with self._calling("unlock the clocks of") as handle:
            nv.nvmlDeviceResetGpuLockedClocks(handle)

    def clock_range_mhz(self) -> tuple[int, int] | None:
        """The lowest and highest SM clock at which the card may run just now, if the driver says.

        NVIDIA does not say whether this follows a lock, so a full range is no proof that there is none.
        """
        with self._calling("read the clock range of") as handle:
            text = fact(nv.nvmlDeviceGetCurrentClockFreqs, handle) or ""
        ends = dict(re.findall(r"\bnvclock(min|max)=(\d{1,5})\b", text))
        return (int(ends["min"]), int(ends["max"])) if len(ends) == 2 else None

    def memory_clock_mhz(self) -> int:
        with self._calling("read the memory clock of") as handle:
            return int(nv.nvmlDeviceGetClockInfo(handle, nv.NVML_CLOCK_MEM))

    def lock_memory(self, min_mhz: int, max_mhz: int) -> None:
        with self._calling("lock the memory clock of") as handle:
            nv.nvmlDeviceSetMemoryLockedClocks(handle, min_mhz, max_mhz)

    def unlock_memory(self) -> None:
        with self._calling("unlock the memory clock of") as handle:
            nv.nvmlDeviceResetMemoryLockedClocks(handle)

    def application_clocks_mhz(self) -> tuple[int, int]:
        with self._calling("read the application clocks of") as handle:
            mem_mhz = nv.nvmlDeviceGetApplicationsClock(handle, nv.NVML_CLOCK_MEM)
            return mem_mhz, nv.nvmlDeviceGetApplicationsClock(handle, nv.NVML_CLOCK_GRAPHICS)

    def set_application_clocks(self, mem_mhz: int, sm_mhz: int) -> None:
        with self._calling("set the application clocks of") as handle:
            kinds = (nv.NVML_CLOCK_MEM, nv.NVML_CLOCK_GRAPHICS)
            defaults = [fact(nv.nvmlDeviceGetDefaultApplicationsClock, handle, kind) for kind in kinds]
            if [mem_mhz, sm_mhz] == defaults:
                nv.nvmlDeviceResetApplicationsClocks(handle)  # Setting any clocks turns auto boost off.
            else:
                nv.nvmlDeviceSetApplicationsClocks(handle, mem_mhz, sm_mhz)

    def power_limit_w(self) -> float:
        """The requested power limit, which is what a write replaces. The enforced limit may be lower."""
        with self._calling("read the power limit of") as handle:
            return float(nv.nvmlDeviceGetPowerManagementLimit(handle) / 1000)

    def set_power_limit(self, limit_w: float) -> None:
        with self._calling("set the power limit of") as handle:
            nv.nvmlDeviceSetPowerManagementLimit(handle, round(limit_w * 1000))
