"""Which of the processes that the driver lists bring work to a card.

A display server, or the server of NVIDIA's Multi-Process Service (MPS), holds a context only for others. It
is no job, and a card that has nothing else is empty. Any process can take such a name, so its user or its
executable must confirm the name.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pynvml as nv

from dvfsd.gpu.nvml.calls import Handle, first_usable

Listing = Callable[[], Any]

PROC = Path("/proc")
NAME_LENGTH = 15  # The kernel cuts a process's name to this length, so the names below are cut too.
MPS_SERVER = "nvidia-cuda-mps"
SERVICES = frozenset({MPS_SERVER, "nv-hostengine", "nvidia-persiste"})
DISPLAY_SERVERS = frozenset(
    {
        *("X", "Xorg", "Xorg.bin", "Xwayland", "gnome-shell", "gnome-remote-de", "mutter-x11-fram"),
        *("kwin_x11", "kwin_wayland", "plasmashell", "sddm-greeter", "cinnamon", "xfwm4", "cosmic-comp"),
        *("sway", "Hyprland", "weston"),
    }
)
# A graphics process counts as drawing only if it holds this much memory, which one frame exceeds. A display
# server that is not listed above holds a few MiB on each card that it does not draw on.
LEAST_GRAPHICS_BYTES = 32 * 2**20
# A process's utilization is read over at most this long. It is a mean in whole percents, in which brief work
# after a long pause would round to nothing.
LONGEST_USE_S = 3.0
NO_SAMPLES = (nv.NVML_ERROR_NOT_FOUND, nv.NVML_SUCCESS)  # pynvml raises even the second as an error.


class _Process(NamedTuple):
    name: str = ""
    genuine: bool = False  # Whether it is known to be the server that its name says.

    def is_server(self, draws: bool) -> bool:
        """Whether it only serves others. A display server counts only if it is on the graphics list."""
        return self.genuine and (draws or self.name not in DISPLAY_SERVERS)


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
    # `list` stands in for a getter that the driver lacks, since calling it gives no processes.
    return ProcessReader(compute, graphics or list, mps or list) if compute else None


class ProcessReader:
    def __init__(self, compute: Listing, graphics: Listing, mps_clients: Listing) -> None:
        self._compute, self._graphics, self._mps_clients = compute, graphics, mps_clients
        self._known: dict[int, _Process] = {}

    @property
    def has_mps(self) -> bool:
        return any(process.name == MPS_SERVER for process in self._known.values())

    def __call__(self) -> dict[str, object]:
        compute = {process.pid for process in self._compute()}
        graphics_bytes = {process.pid: process.usedGpuMemory for process in self._graphics()}
        known = self._known = {
            pid: self._known.get(pid) or _look_up(pid) for pid in (*compute, *graphics_bytes)
        }
        servers = {pid for pid, process in known.items() if process.is_server(pid in graphics_bytes)}
        # NVML may name MPS clients only on their own list.
        if self.has_mps:
            compute.update(process.pid for process in self._mps_clients())
        computing = compute - servers
        drawing = {
            pid
            for pid, used in graphics_bytes.items()
            if pid not in servers and (used is None or used >= LEAST_GRAPHICS_BYTES)
        }
        return {
            # Graphics processes are listed only if nothing computes, so that a desktop's many windows are not
            # charged for the energy of a job beside them.
            "pids": tuple(sorted(computing or drawing)),
            # With nothing computing, whatever keeps a display server's card busy is graphics.
            "graphics": bool(drawing or (graphics_bytes and not computing)),
            # These are given only beside compute work, when it must be found out which of the two is busy.
            "graphics_pids": tuple(sorted(drawing)) if computing - drawing else (),
        }


class UseReader:
    """Reads each process's mean utilization since the last call."""

    def __init__(self, handle: Handle, processes: ProcessReader) -> None:
        self._handle, self._processes = handle, processes
        self._read_s = time.monotonic()

    def __call__(self) -> dict[str, object]:
        if self._processes.has_mps:  # Its clients run in one context, and the driver cannot tell them apart.
            return {}
        earlier_s, self._read_s = self._read_s, time.monotonic()
        return {"use_pct": use_pct(self._handle, min(self._read_s - earlier_s, LONGEST_USE_S))}


def use_pct(handle: Handle, seconds: float = LONGEST_USE_S) -> dict[int, float]:
    """Each process's mean utilization over the last few seconds, by pid.

    The driver stamps its samples by the wall clock.
    """
    try:
        samples = nv.nvmlDeviceGetProcessUtilization(handle, round((time.time() - seconds) * 1e6))
    except nv.NVMLError as error:
        if error.value not in NO_SAMPLES:
            raise
        return {}
    return {sample.pid: sample.smUtil for sample in samples}


def _look_up(pid: int) -> _Process:
    folder = PROC / str(pid)
    with suppress(OSError):  # The process has ended, or is in another PID namespace.
        name = (folder / "comm").read_text(errors="replace").removesuffix("\n")
        return _Process(name, name in SERVICES | DISPLAY_SERVERS and _is_genuine(folder))
    return _Process()


def _is_genuine(folder: Path) -> bool:
    """Whether a process with a server's name can be trusted to be one.

    It can if its user could stop dvfsd anyway, or if it runs such a server's program that root installed.
    """
    if folder.stat().st_uid in (0, os.geteuid()):
        return True
    with suppress(OSError):  # Another user's program shows only with CAP_SYS_PTRACE.
        program = folder / "exe"
        name = program.readlink().name.removesuffix(" (deleted)")[:NAME_LENGTH]
        return name in SERVICES | DISPLAY_SERVERS and program.stat().st_uid == 0
    return False
