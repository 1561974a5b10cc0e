"""The errors that dvfsd expects. Each message names the cause and, where there is one, the fix."""

from enum import Enum


class DvfsdError(Exception):
    """A failure that a command reports in one message, with no traceback."""

    exit_status = 1


class InputError(DvfsdError):
    """Bad usage, or a configuration, profile, trace or sweep that cannot be used."""

    exit_status = 2


class AbsentError(InputError):
    """A file that cannot be read now, as when its mount has yet to come."""


def reportable(error: Exception) -> DvfsdError:
    """Turn any exception into a DvfsdError, for a thread that must hand its failure on."""
    if isinstance(error, DvfsdError):
        return error
    return DvfsdError(f"dvfsd failed with {error!r}. Please report this.")


class Fault(Enum):
    """Why a call to the driver failed, as far as a caller can act on it."""

    NO_DRIVER = "no_driver"
    DRIVER_MISMATCH = "driver_mismatch"  # The library was upgraded under a loaded kernel module.
    NO_PERMISSION = "no_permission"
    NOT_SUPPORTED = "not_supported"
    LOST = "lost"  # A dead GPU often answers "unknown error", so that counts as lost too.
    OTHER = "other"


class GpuError(DvfsdError):
    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault
