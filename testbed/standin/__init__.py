"""A handle on the stand-in NVML in this folder: add cards, give them work, break them, see what was set.

It needs only the standard library, so that a virtual machine can run it too.
"""

import ctypes
import itertools
import mmap
import os
import subprocess
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from testbed.standin.state import (
    COMPUTE_LIST,
    FOR_EVER,
    GRAPHICS_LIST,
    HANG,
    MODELS,
    MPS_LIST,
    POWER_MW,
    WORK,
    Listed,
    Model,
    NodeState,
)

LIBRARY_NAME = "libnvidia-ml.so.1"
SOURCE_DIR = Path(__file__).parent
COMPILER = os.environ.get("CC", "cc")
VOLTA, BLACKWELL = 5, 10
ARGUMENT_COUNTS = {
    "ResetGpuLockedClocks": 0,
    "ResetMemoryLockedClocks": 0,
    "ResetApplicationsClocks": 0,
    "SetPowerManagementLimit": 1,
}


class Code(IntEnum):
    """NVML's return codes, written out again so that a slip in dvfsd's own table shows."""

    SUCCESS = 0
    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    FUNCTION_NOT_FOUND = 13
    GPU_IS_LOST = 15
    OPERATING_SYSTEM = 17
    LIB_RM_VERSION_MISMATCH = 18
    DEPRECATED = 26
    NOT_READY = 27
    UNKNOWN = 999


class Settings(NamedTuple):
    lock_mhz: tuple[int, int] | None
    application_mhz: tuple[int, int]
    power_limit_w: float
    memory_lock_mhz: int | None = None


class Write(NamedTuple):
    index: int
    call: str
    args: tuple[int, ...]
    result: Code


def build_library(folder: Path) -> Path:
    """Compile the stand-in into a folder, and return that folder."""
    folder.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", "-Wall", f"-Wl,-soname,{LIBRARY_NAME}", "-Wl,-Bsymbolic"]
    subprocess.run(
        [COMPILER, *flags, "-o", folder / LIBRARY_NAME, *SOURCE_DIR.glob("*.c"), "-lm"], check=True
    )
    return folder


def _nearest_driver(architecture: int, driver: int) -> int:
    """Branch 580 is the last for Volta and older cards, and 570 the first for Blackwell."""
    if architecture <= VOLTA:
        return min(driver, 580)
    return 580 if architecture == BLACKWELL and driver < 570 else driver


class Standin:
    """One node's cards. Any number of processes may hold the same node."""

    def __init__(self, state_file: Path, library_dir: Path) -> None:
        self.state_file, self.library_dir = state_file, library_dir
        self.drivers = itertools.repeat(580)  # Each card that is added without a `driver` takes the next.
        # Once it is loaded, this is also the library that pynvml gets by name in this process.
        self.library = ctypes.CDLL(str(library_dir / LIBRARY_NAME))
        self.library.card_sm_mhz.restype = ctypes.c_int64
        self.library.card_total.restype = self.library.card_rate.restype = ctypes.c_double
        assert ctypes.c_size_t.in_dll(self.library, "node_size").value == ctypes.sizeof(NodeState)
        with state_file.open("r+b") as file:
            self._node = NodeState.from_buffer(mmap.mmap(file.fileno(), 0))

    @classmethod
    def create(cls, state_file: Path, library_dir: Path) -> "Standin":
        state_file.write_bytes(bytes(NodeState()))
        Path(f"{state_file}.writes").write_text("")
        return cls(state_file, library_dir)

    @property
    def env(self) -> dict[str, str]:
        """What another process needs in order to see this node."""
        library_path = filter(None, [str(self.library_dir), os.environ.get("LD_LIBRARY_PATH")])
        return {"DVFSD_STANDIN": str(self.state_file), "LD_LIBRARY_PATH": os.pathsep.join(library_path)}

    @property
    def gpus(self) -> list["StandinGpu"]:
        return [StandinGpu(self, card) for card in self._node.cards[: self._node.count]]

    @property
    def open_sessions(self) -> int:
        """Calls of nvmlInit that no nvmlShutdown has matched."""
        return self._node.open_sessions

    @property
    def gpm_allocations(self) -> int:
        return self._node.gpm_allocations

    def add(self, kind="h100", work="empty", *, power_limit_w=None, minor=None, board=None, **model):
        """Plug in a card. Further keywords change its model, as `step_mhz=0` does to list no clocks."""
        index = self._node.count
        card = self._node.cards[index]
        card.model = Model(**MODELS[kind] | model)
        card.model.driver = _nearest_driver(card.model.architecture, card.model.driver or next(self.drivers))
        card.index, card.uuid = index, f"GPU-{index:08x}-57a0-4d10-8000-000000000000".encode()
        card.minor = index if minor is None else minor
        card.board = 0x100 * (index + 1) if board is None else board
        gpu = StandinGpu(self, card)
        gpu.application_mhz = (card.model.mem_mhz, card.model.default_mhz)
        gpu.power_limit_w = power_limit_w or card.model.default_limit_mw / 1000
        gpu.run(work)
        card.totals[POWER_MW] = 1e9  # The driver has been loaded for a while.
        self._node.count += 1
        return gpu

    def settings(self) -> list[Settings]:
        return [gpu.settings() for gpu in self.gpus]

    def writes(self) -> list[Write]:
        """Every call of a setter so far, refused or not."""
        rows = map(str.split, Path(f"{self.state_file}.writes").read_text().splitlines())
        return [
            Write(int(index), call, tuple(map(int, args[: ARGUMENT_COUNTS.get(call, 2)])), Code(int(result)))
            for index, call, result, *args in rows
        ]

    def set_time(self, now_s: float | None) -> None:
        """Have the cards stand at this moment for this process, or with None follow the real clock again."""
        ctypes.c_int64.in_dll(self.library, "given_ns").value = round((now_s or 0) * 1e9)

    def fail_init(self, code: Code | None) -> None:
        """Sessions that are open already carry on, as they do after a driver upgrade."""
        self._node.init_code = code or Code.SUCCESS

    def kill_at_setter(self, number: int, *, after: bool = False) -> None:
        """SIGKILL whichever process makes the `number`th setter call from now. Zero disarms it."""
        self._node.kill_after, self._node.setters_until_kill = after, number


class StandinGpu:
    """One card. Assigning a setting here is somebody else's doing, and is not logged."""

    def __init__(self, node: Standin, card) -> None:
        self._node, self._card = node, card
        self.index, self.uuid = card.index, card.uuid.decode()

    def _change(self, **fields) -> None:
        self._node.library.card_advance(ctypes.byref(self._card))
        for name, value in fields.items():
            setattr(self._card, name, value)

    def run(self, work: str, pids=None, *, graphics_mib=None, mps_clients=(), use_pct=None) -> None:
        """`pids` have compute contexts. `graphics_mib` gives, by pid, the memory of graphics contexts.

        `use_pct` says, by pid, who does the work. By default all of the processes do equal parts.
        """
        if pids is None:
            pids = [] if work == "empty" else [os.getpid()]
        listed = [
            *(Listed(pid, COMPUTE_LIST, 1024) for pid in pids),
            *(Listed(pid, GRAPHICS_LIST, mib) for pid, mib in (graphics_mib or {}).items()),
            *(Listed(pid, MPS_LIST, 1024) for pid in mps_clients),
        ]
        for each in listed:
            each.use_pct = use_pct.get(each.pid, 0) if use_pct else int(WORK[work].busy_pct / len(listed))
        self._card.processes[: len(listed)] = listed
        self._change(work=WORK[work], pid_count=len(listed))

    @property
    def use_readings(self) -> int:
        """How often it has said which processes do its work."""
        return self._card.use_readings

    def limit_from_controller(self, limit_w: float | None) -> None:
        """Enforce a limit out of band, or lift it. The requested one stays."""
        self._change(controller_limit_mw=round((limit_w or 0) * 1000))

    def steer(self, *, profile_bits=(), smoothing=False) -> None:
        """Turn on Blackwell's workload power profiles, or its power smoothing."""
        self._change(power_profiles=sum(1 << bit for bit in profile_bits), power_smoothing=smoothing)

    def plug_in_display(self) -> None:
        self._card.display = True

    def add_event_reasons(self, bits: int) -> None:
        self._card.more_reasons = bits

    @property
    def lock_mhz(self) -> tuple[int, int] | None:
        return (self._card.lock_min_mhz, self._card.lock_max_mhz) if self._card.lock_max_mhz else None

    @lock_mhz.setter
    def lock_mhz(self, lock: tuple[int, int] | None) -> None:
        min_mhz, max_mhz = lock or (0, 0)
        self._change(lock_min_mhz=min_mhz, lock_max_mhz=max_mhz)

    @property
    def memory_lock_mhz(self) -> int | None:
        return self._card.memory_lock_max_mhz or None

    @memory_lock_mhz.setter
    def memory_lock_mhz(self, mem_mhz: int | None) -> None:
        self._change(memory_lock_min_mhz=mem_mhz or 0, memory_lock_max_mhz=mem_mhz or 0)

    @property
    def application_mhz(self) -> tuple[int, int]:
        return self._card.application_mem_mhz, self._card.application_sm_mhz

    @application_mhz.setter
    def application_mhz(self, clocks: tuple[int, int]) -> None:
        self._change(application_mem_mhz=clocks[0], application_sm_mhz=clocks[1])

    @property
    def power_limit_w(self) -> float:
        return self._card.limit_mw / 1000

    @power_limit_w.setter
    def power_limit_w(self, limit_w: float) -> None:
        self._change(limit_mw=round(limit_w * 1000))

    def settings(self) -> Settings:
        return Settings(self.lock_mhz, self.application_mhz, self.power_limit_w, self.memory_lock_mhz)

    def writes(self) -> list[Write]:
        return [write for write in self._node.writes() if write.index == self.index]

    @property
    def sm_mhz(self) -> int:
        return self._node.library.card_sm_mhz(ctypes.byref(self._card))

    @property
    def power_w(self) -> float:
        return self._node.library.card_rate(ctypes.byref(self._card), POWER_MW) / 1000

    @property
    def energy_j(self) -> float:
        return self._node.library.card_total(ctypes.byref(self._card), POWER_MW) / 1000

    @property
    def calls(self) -> int:
        return self._card.calls

    @property
    def hung_calls(self) -> int:
        return self._card.hung_calls

    @property
    def clock_listings(self) -> int:
        return self._card.clock_listings

    def fail(self, code: int, call: str = "", *, times: int | None = None) -> None:
        """Answer `code` to calls whose name contains `call`, so many times or until `recover`."""
        free = next(fault for fault in self._card.faults if not fault.times)
        free.call, free.code = call.encode(), code
        free.times = times or FOR_EVER  # Last, because it arms the fault.

    def hang(self, call: str = "") -> None:
        self.fail(HANG, call)

    def report_nonsense(self) -> None:
        self._card.nonsense = True

    def stick_gpm_at_zero(self) -> None:
        self._card.gpm_stuck = True

    def ignore_settings(self) -> None:
        """Setters succeed, and the clock does not follow."""
        self._change(ignores_settings=True)

    def take_nvlinks_down(self, count: int) -> None:
        self._card.nvlinks_down = count

    def restart_energy(self) -> None:
        self._change()
        self._card.totals[POWER_MW] = 0

    def recover(self) -> None:
        for fault in self._card.faults:
            fault.times = 0
        self._change(nonsense=False, gpm_stuck=False, ignores_settings=False)
