"""Calling NVML on one card, and telling what it lacks from what has gone wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import pynvml as nv
from msgspec import Struct

from dvfsd.base.errors import Fault
from dvfsd.gpu.nvml.errors import TRANSIENT, UNREACHABLE, Code, fault_of, gpu_error

T = TypeVar("T")
Handle = Any

# These are the members of NVML's value union, indexed by nvmlValueType_t.
FIELD_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


class Device(Struct, frozen=True):
    index: int
    handle: Handle
    is_open: Callable[[], bool]

    @contextmanager
    def calling(self, action: str) -> Iterator[Handle]:
        """Yield the handle, and turn any NVML error in the block into a GpuError.

        `action` completes the message "cannot ... GPU 3", as "lock the clocks of" does.
        """
        try:
            if not self.is_open():  # In a later session, the same handle could be another card's.
                raise nv.NVMLError(Code.UNINITIALIZED)
            yield self.handle
        except nv.NVMLError as error:
            raise gpu_error(error.value, f"{action} GPU {self.index}") from error


@contextmanager
def translated(action: str) -> Iterator[None]:
    try:
        yield
    except nv.NVMLError as error:
        raise gpu_error(error.value, action) from error


def raise_if_gone(handle: Handle, error: Any) -> None:
    """Raise the error if it means that the card or the driver is gone.

    A healthy card can refuse one counter as a dead one refuses all, so a second call decides.
    """
    if error.value in UNREACHABLE:
        try:
            nv.nvmlDeviceGetClockInfo(handle, nv.NVML_CLOCK_SM)
            return
        except nv.NVMLError as second:
            error = second
    if error.value in UNREACHABLE or fault_of(error.value) in (Fault.LOST, Fault.NO_DRIVER):
        raise error


def field_values(handle: Handle, *field_ids: int | tuple[int, int]) -> list[float]:
    """Read NVML fields, each named by its id or by an id and a scope.

    The call succeeds even when its entries fail, so each entry's own status is checked.
    """
    values = []
    for entry in nv.nvmlDeviceGetFieldValues(handle, field_ids):
        if status := entry.nvmlReturn:
            raise nv.NVMLError(status)
        if entry.valueType >= len(FIELD_MEMBERS):
            raise nv.NVMLError(Code.NOT_SUPPORTED)
        values.append(getattr(entry.value, FIELD_MEMBERS[entry.valueType]))
    return values


def fact(query: Callable[..., T], handle: Handle, *arguments: object) -> T | None:
    """Ask the card one thing, and return None if it will not say.

    A transient failure is raised. That fails the whole opening of the card, which is then tried again.
    """
    try:
        return query(handle, *arguments)
    except UnicodeDecodeError:  # pynvml decodes whatever bytes the driver left in a name's buffer.
        return None
    except nv.NVMLError as error:
        if error.value in TRANSIENT:
            raise
        raise_if_gone(handle, error)
        return None


def supported(handle: Handle, query: Callable[[], object]) -> bool:
    """Whether the card has this query. Only "not supported" rules it out, as other failures may pass."""
    try:
        query()
    except nv.NVMLError as error:
        raise_if_gone(handle, error)
        return fault_of(error.value) is not Fault.NOT_SUPPORTED
    return True


def usable(handle: Handle, *queries: Callable[[Handle], Any]) -> list[Callable[[], Any]]:
    """Those of these getters that the driver has, each bound to the card."""
    return [bound for query in queries if (bound := first_usable(handle, query))]


def first_usable(handle: Handle, *queries: Callable[[Handle], Any]) -> Callable[[], Any] | None:
    """The first of these getters that the driver has, bound to the card. Give the best first."""
    bound = (partial(query, handle) for query in queries)
    return next((query for query in bound if supported(handle, query)), None)
