"""Who has asked for which GPUs to run at full speed, and the file that carries that across a restart."""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from dvfsd.base.errors import DvfsdError
from dvfsd.base.paths import replace_file
from dvfsd.base.versioned import NewerFormat, Unreadable, Versioned, decode_versioned
from dvfsd.gpu.records import Card
from dvfsd.jobs.identify import read_stat

log = logging.getLogger(__name__)

FORMAT = 1
FILE_NAME = "holds.json"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Hold(Struct, frozen=True):
    """A demand for full speed on one GPU, for one job, or with neither of those on the whole node."""

    uuid: str | None = None
    job_id: str | None = None
    reason: str = ""
    # It ends at this time on the monotonic clock, which runs on across a restart and is never set.
    until_s: float | None = None
    detach: bool = False  # The daemon also closes the driver.
    owner_pid: int | None = None  # The hold ends with this process. It is None for the operator's hold.
    lend: bool = False  # The owner changes the GPU's settings itself, and the daemon leaves them alone.
    # The owner's start time tells it from a later process that gets its pid.
    owner_start_tick: int | None = None

    def covers(self, uuid: str, job_ids: Collection[str] = ()) -> bool:
        return self.job_id in job_ids if self.job_id else self.uuid in (None, uuid)

    def replaces(self, other: "Hold") -> bool:
        """Whether both have the same scope and owner, so that this one takes the other's place."""
        return (self.uuid, self.job_id, self.owner_pid, self.detach) == (
            other.uuid,
            other.job_id,
            other.owner_pid,
            other.detach,
        )

    @property
    def clause(self) -> str:
        owner = "the operator" if self.owner_pid is None else f"process {self.owner_pid}"
        return f"held by {owner} ({self.reason})" if self.reason else f"held by {owner}"

    def target(self, cards: Collection[Card]) -> str:
        """What the hold covers, in words for the log."""
        gpu = next((f"GPU {card.index}" for card in cards if card.uuid == self.uuid), self.uuid)
        return f"job {self.job_id}" if self.job_id else gpu or "every GPU"

    def lapsed(self, now_s: float) -> bool:
        if self.owner_pid is not None and _has_exited(self.owner_pid, self.owner_start_tick):
            return True
        return self.until_s is not None and now_s >= self.until_s


def start_tick_of(pid: int | None) -> int | None:
    """When a process started, if that can be read."""
    with suppress(OSError):
        return None if pid is None else read_stat(pid).start_tick
    return None


def _has_exited(pid: int, start_tick: int | None) -> bool:
    """Whether the process has gone, is a zombie, or has left its pid to a later process."""
    try:
        stat = read_stat(pid)
    except OSError as error:
        return isinstance(error, FileNotFoundError | ProcessLookupError)
    return stat.zombie or start_tick not in (None, stat.start_tick)


class _Stored(Versioned, frozen=True):
    boot_id: str = ""  # Process ids and monotonic times mean nothing after a reboot.
    holds: tuple[Hold, ...] = ()


def without_gpus(
    holds: tuple[Hold, ...], owner_pid: int | None, uuids: Collection[str], node: Collection[str]
) -> tuple[Hold, ...]:
    """Lift one owner's holds on some GPUs. A hold on the whole node stays on its other GPUs."""
    kept: list[Hold] = []
    for hold in holds:
        if hold.owner_pid != owner_pid or hold.job_id or hold.detach:
            kept.append(hold)
        else:
            rest = (uuid for uuid in ([hold.uuid] if hold.uuid else node) if uuid not in uuids)
            kept.extend(msgspec.structs.replace(hold, uuid=uuid) for uuid in rest)
    return tuple(kept)


def save_holds(directory: Path, holds: tuple[Hold, ...]) -> None:
    stored = _Stored(FORMAT, _BOOT_ID.read_text().strip(), holds)
    replace_file(directory / FILE_NAME, msgspec.json.encode(stored))


def load_holds(directory: Path) -> tuple[Hold, ...]:
    path = directory / FILE_NAME
    try:
        stored = decode_versioned(path.read_bytes(), _Stored, FORMAT)
        return stored.holds if stored.boot_id == _BOOT_ID.read_text().strip() else ()
    except NewerFormat as error:
        raise DvfsdError(f"{path} is from a newer dvfsd. Run that version, or delete the file.") from error
    except FileNotFoundError:
        return ()
    except (OSError, Unreadable) as error:
        log.warning("cannot read %s (%s), so every GPU is held until `dvfsd resume`", path, error)
        return (Hold(reason="the saved holds were unreadable"),)
