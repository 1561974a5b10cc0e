"""Which of the processes that the driver lists bring work to a card.

A display server or the MPS server holds a context only for others. It is no job, and a card that has
nothing else is empty.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pynvml as nv

from dvfsd.gpu.nvml.calls import Handle, first_usable

Listing = Callable[[], Any]

PROC = Path("/proc")
# Names as the kernel keeps them, cut to 15 characters.
MPS_SERVER = "nvidia-cuda-mps"
SERVERS = frozenset(
    {
        *(MPS_SERVER, "nv-hostengine", "nvidia-persiste"),
        *("X", "Xorg", "Xorg.bin", "Xwayland", "gnome-shell", "gnome-remote-de", "mutter-x11-fram"),
        *("kwin_x11", "kwin_wayland", "plasmashell", "sddm-greeter", "cinnamon", "xfwm4", "cosmic-comp"),
        *("sway", "Hyprland", "weston"),
    }
)
# A server of any other name holds a few MiB on each card that it does not draw on. One frame takes more.
LEAST_GRAPHICS_BYTES = 32 * 2**20


def process_reader(handle: Handle) -> "ProcessReader | None":
    # Drivers before 510 have only the second getter of each pair.
    compute = first_usable(
        handle, nv.nvmlDeviceGetComputeRunningProcesses_v3, nv.nvmlDeviceGetComputeRunningProcesses_v2
    )
    graphics = first_usable(
        handle, nv.nvmlDeviceGetGraphicsRunningProcesses_v3, nv.nvmlDeviceGetGraphicsRunningProcesses_v2
    )
    mps = first_usable(
        handle, nv.nvmlDeviceGetMPSComputeRunningProcesses_v3, nv.nvmlDeviceGetMPSComputeRunningProcesses_v2
    )
    return ProcessReader(compute, graphics or list, mps or list) if compute else None


class ProcessReader:
    def __init__(self, compute: Listing, graphics: Listing, mps_clients: Listing) -> None:
        self._compute, self._graphics, self._mps_clients = compute, graphics, mps_clients
        self._names: dict[int, str] = {}

    def __call__(self) -> dict[str, object]:
        compute = {process.pid for process in self._compute()}
        graphics_bytes = {process.pid: process.usedGpuMemory for process in self._graphics()}
        names = self._names = {
            pid: self._names[pid] if pid in self._names else _name(pid) for pid in (*compute, *graphics_bytes)
        }
        if MPS_SERVER in names.values():  # NVML may name MPS clients only on their own list.
            compute.update(process.pid for process in self._mps_clients())
        computing = {pid for pid in compute if names.get(pid) not in SERVERS}
        drawing = {
            pid
            for pid, used in graphics_bytes.items()
            if names[pid] not in SERVERS and (used is None or used >= LEAST_GRAPHICS_BYTES)
        }
        return {
            # A desktop's many windows must not share the energy of the one job beside them.
            "pids": tuple(sorted(computing or drawing)),
            # With nothing computing, whatever keeps a display server's card busy is graphics.
            "graphics": bool(drawing or (graphics_bytes and not computing)),
        }


def _name(pid: int) -> str:
    with suppress(OSError):  # The process has ended, or is in another PID namespace.
        return (PROC / f"{pid}/comm").read_text(errors="replace").removesuffix("\n")
    return ""
