"""The one place where NVML's return codes become dvfsd's errors."""

import os
from enum import IntEnum
from pathlib import Path

from dvfsd.base.errors import Fault, GpuError

KERNEL_MODULE = Path("/sys/module/nvidia")
CONTROL_NODE = Path("/dev/nvidiactl")


class Code(IntEnum):
    """NVML's failures, numbered as in nvml.h. Older bindings lack names for some."""

    UNINITIALIZED = 1
    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    INSUFFICIENT_POWER = 8
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    LIBRARY_NOT_FOUND = 12
    FUNCTION_NOT_FOUND = 13
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    OPERATING_SYSTEM = 17
    LIB_RM_VERSION_MISMATCH = 18
    ARGUMENT_VERSION_MISMATCH = 25
    DEPRECATED = 26
    NOT_READY = 27
    GPU_NOT_FOUND = 28
    UNKNOWN = 999


# Answers that say "ask again", and nothing about what the card can do.
TRANSIENT = frozenset({Code.TIMEOUT, Code.NOT_READY})
# Every call gets one of these answers once a card is dead or its device nodes are closed. A healthy card may
# also give one for a single call.
UNREACHABLE = frozenset({Code.UNKNOWN, Code.NO_PERMISSION, Code.OPERATING_SYSTEM})

_UNHIDE = (
    "In the systemd unit, turn PrivateDevices and PrivateUsers off, and give DeviceAllow char-nvidia,"
    " char-nvidiactl, char-nvidia-frontend and char-nvidia-caps; in a container, pass the GPUs in."
)
_REVOKED = (
    "its device nodes are hidden from this process, as they can be from a running container after"
    f" `systemctl daemon-reload`. Restart dvfsd or its container. {_UNHIDE}"
)
_ROOT_REFUSED = (
    "no permission, although dvfsd is root. Reading needs access to /dev/nvidia*, and changing a setting"
    " needs the host's CAP_SYS_ADMIN: give a container that capability, and turn PrivateUsers off in a unit."
    " In a virtual machine, the host may forbid it."
)
_FIND_XID = "Look for an Xid in `dmesg`; it may need a reset or a reboot."

_MEANINGS: dict[int, tuple[Fault, str]] = {
    Code.LIBRARY_NOT_FOUND: (
        Fault.NO_DRIVER,
        "no NVIDIA driver is installed (libnvidia-ml.so.1 was not found)."
        " Install the driver, or try `dvfsd run --simulate`.",
    ),
    Code.DRIVER_NOT_LOADED: (
        Fault.NO_DRIVER,
        "the NVIDIA driver is not loaded. Load it with `modprobe nvidia`. If `nvidia-smi` works, the device"
        " nodes are hidden from dvfsd: check PrivateDevices and DeviceAllow in its unit.",
    ),
    Code.LIB_RM_VERSION_MISMATCH: (
        Fault.DRIVER_MISMATCH,
        "the NVIDIA library and the loaded kernel module differ in version, as after a driver upgrade."
        " Reload the module or reboot, then restart dvfsd.",
    ),
    Code.OPERATING_SYSTEM: (Fault.NO_PERMISSION, f"the operating system blocks the device nodes. {_UNHIDE}"),
    Code.NO_PERMISSION: (Fault.NO_PERMISSION, "no permission. Run dvfsd as root."),
    Code.NOT_SUPPORTED: (Fault.NOT_SUPPORTED, "this card does not support it. See `dvfsd doctor`."),
    Code.FUNCTION_NOT_FOUND: (Fault.NOT_SUPPORTED, "this driver is too old for it. Upgrade the driver."),
    Code.ARGUMENT_VERSION_MISMATCH: (Fault.NOT_SUPPORTED, "this driver has another version of that call."),
    Code.DEPRECATED: (Fault.NOT_SUPPORTED, "this driver has dropped it. See `dvfsd doctor`."),
    Code.GPU_IS_LOST: (Fault.LOST, f"the GPU has fallen off the bus. {_FIND_XID}"),
    Code.GPU_NOT_FOUND: (Fault.LOST, f"the driver no longer finds the GPU. {_FIND_XID}"),
    Code.RESET_REQUIRED: (Fault.LOST, f"the GPU asks to be reset. {_FIND_XID}"),
    Code.UNKNOWN: (
        Fault.LOST,
        "the driver gave an unknown error, as it does for a lost GPU, and when its device nodes are hidden."
        " If `nvidia-smi` on the host shows the GPU, check DeviceAllow or restart the container. If not,"
        " look for an Xid in `dmesg`.",
    ),
    Code.UNINITIALIZED: (Fault.LOST, "the driver has been closed."),
    Code.INVALID_ARGUMENT: (Fault.OTHER, "the driver refused the value as invalid."),
    Code.INSUFFICIENT_POWER: (Fault.OTHER, "the card lacks external power. Check its power cables."),
    Code.TIMEOUT: (Fault.OTHER, "the driver timed out. Try again."),
    Code.NOT_READY: (Fault.OTHER, "the driver is not ready. Try again."),
}


def fault_of(code: int) -> Fault:
    return _MEANINGS[code][0] if code in _MEANINGS else Fault.OTHER


def gpu_error(code: int, action: str) -> GpuError:
    """The error for an `action`, such as "lock the clocks of GPU 3", that failed with this code."""
    explanation = _MEANINGS[code][1] if code in _MEANINGS else f"NVML error {code}. Check `nvidia-smi`."
    if code in (Code.UNKNOWN, Code.GPU_IS_LOST) and _nodes_are_hidden():
        explanation = _REVOKED
    elif code == Code.NO_PERMISSION and os.geteuid() == 0:
        explanation = _ROOT_REFUSED
    return GpuError(fault_of(code), f"cannot {action}: {explanation}")


def connect_error(code: int) -> GpuError:
    """The error for a driver that would not open.

    NVML blames hidden device nodes on a missing driver or on nothing at all, so look at them directly.
    """
    action = "open the NVIDIA driver"
    if code in (Code.DRIVER_NOT_LOADED, Code.UNKNOWN) and _nodes_are_hidden():
        # NVML makes the nodes on first use, which the unit's sandbox keeps the daemon from doing.
        cause = (
            f"it is loaded, but its device nodes are hidden from this process, or not made yet. If the host"
            f" has no {CONTROL_NODE}, run `nvidia-smi` once as root, or enable nvidia-persistenced."
        )
        return GpuError(Fault.NO_PERMISSION, f"cannot {action}: {cause} {_UNHIDE}")
    if code == Code.UNKNOWN:
        cause = "it gave an unknown error, as it does when its device nodes are hidden."
        return GpuError(Fault.OTHER, f"cannot {action}: {cause} {_UNHIDE}")
    return gpu_error(code, action)


def _nodes_are_hidden() -> bool:
    """Whether the driver is loaded but out of reach. access(2) heeds cgroups too, and opens nothing."""
    return KERNEL_MODULE.exists() and not os.access(CONTROL_NODE, os.R_OK | os.W_OK)
