"""The record of what must be undone: one small file for each card and lever.

A file's name holds all that an undo needs, so that damage to its contents cannot strand a card, nor cast
suspicion on a card that was never touched. Cards share no file, so their workers share no lock.

A lever is one of the driver's controls, such as locked clocks or the power limit. A file is named
UUID@LEVER@FOUND.json, where FOUND is the position to go back to, and is left out for a lock. A claim is a
file lock that lets only one process change a card and its entries.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote

import msgspec

from dvfsd.actuator.lock import still_locks, try_lock
from dvfsd.base.errors import DvfsdError
from dvfsd.base.paths import make_own_dir
from dvfsd.base.versioned import NewerFormat, Unreadable, Versioned, decode_versioned
from dvfsd.gpu.records import Lever

FIRST_FORMAT = 1
# Format 2 adds the memory lock, and only that lever's file is marked with it. A release that reads format 1
# then refuses a journal that holds a memory lock, and can still undo any other.
FORMAT = 2

# A lever's position: (lowest, highest) MHz for either lock, (memory, SM) MHz for application clocks, and
# (milliwatts,) for a power limit. No lock is ().
Position = tuple[int, ...]

_NAME = re.compile(r"[^@]+@(locked_clocks|memory_lock|application_clocks@\d+@\d+|power_limit@\d+)\.json")


class JournalError(DvfsdError):
    pass


class CardBusy(DvfsdError):
    pass


class Entry(msgspec.Struct, frozen=True):
    """One lever of one card. With neither `applied` nor `pending`, the file's contents were lost."""

    uuid: str
    lever: Lever
    found: Position  # Where the lever stood before dvfsd moved it. An undo goes back to this.
    applied: Position | None = None  # What the driver last accepted.
    pending: Position | None = None  # A write that may or may not have landed.


class _Contents(Versioned, frozen=True):
    applied: Position | None
    pending: Position | None


class Journal:
    def __init__(self, runtime_dir: Path) -> None:
        self.folder = runtime_dir / "journal"
        self._claims = runtime_dir / "claims"
        self._kept: dict[str, BinaryIO] = {}  # By UUID, the claims that `keeping` holds.
        self._undone: set[Path] = set()  # Entries that could not be removed from a read-only folder.

    def entries(self) -> list[Entry]:
        with self._failing_to("read"):
            paths = sorted(self.folder.iterdir()) if self.folder.is_dir() else []
        if self._undone and os.access(self.folder, os.W_OK):
            self._undone.clear()  # Their files can be deleted now, so they count as leftovers again.
        owed = (path for path in paths if path.suffix == ".json" and path not in self._undone)
        return [entry for path in owed if (entry := _read(path))]

    def has(self, entry: Entry) -> bool:
        return os.path.lexists(self._path(entry))

    def write(self, entry: Entry) -> None:
        """Replace an entry atomically. There is no fsync, as no setting outlives a reboot."""
        with self._failing_to("write"):
            self.folder.mkdir(mode=0o755, exist_ok=True)
            path = self._path(entry)
            draft = path.with_suffix(".tmp")
            needed = FORMAT if entry.lever is Lever.MEMORY_LOCK else FIRST_FORMAT
            draft.write_bytes(msgspec.json.encode(_Contents(needed, entry.applied, entry.pending)))
            draft.replace(path)
        self._undone.discard(path)

    def remove(self, entry: Entry) -> None:
        """Mark an entry as undone. If a read-only folder keeps its file, the entry is ignored from now on."""
        if self.has(entry) and not os.access(self.folder, os.W_OK):
            self._undone.add(self._path(entry))
            return
        with self._failing_to("write"):
            self._path(entry).unlink(missing_ok=True)

    def claim(self, uuid: str) -> BinaryIO:
        """Take the sole right to change a card and its entries, until the result is closed."""
        if (kept := self._kept.get(uuid)) and self.is_valid(kept, uuid):
            return os.fdopen(os.dup(kept.fileno()), "rb")  # The lock lasts until every copy is closed.
        return self._lock(self._claim_path(uuid), "changing this GPU, or a call to it has not returned")

    def is_valid(self, claim: BinaryIO, uuid: str) -> bool:
        return still_locks(claim, self._claim_path(uuid))

    @contextmanager
    def keeping(self, uuid: str) -> Iterator[None]:
        """Hold a card's claim for the whole block, and share it with the actuators that use this journal.

        An actuator by itself gives up its claim whenever the card is back at full speed.
        """
        with self.claim(uuid) as self._kept[uuid]:
            try:
                yield
            finally:
                del self._kept[uuid]

    def reserve(self, uuid: str) -> BinaryIO:
        """Be the only command that measures a card, until the result is closed.

        Unlike a claim, this does not stop a daemon from changing the card.
        """
        return self._lock(self._claim_path(f"{uuid}.measuring"), f"measuring {uuid}")

    def orphans(self) -> set[str]:
        """The UUIDs of the cards that have entries but no claim, as after a crash or a failed undo."""
        return {uuid for uuid in {entry.uuid for entry in self.entries()} if not self.is_claimed(uuid)}

    def is_claimed(self, uuid: str) -> bool:
        try:
            self.claim(uuid).close()
        except CardBusy:
            return True
        return False

    def _lock(self, path: Path, activity: str) -> BinaryIO:
        # The runtime directory may be open to all, as a container's tmpfs is, so each folder is checked.
        for folder in (self.folder.parent, self.folder, self._claims):
            make_own_dir(folder)
        with self._failing_to("write"):
            if lock := try_lock(path):
                return lock
        raise CardBusy(f"another dvfsd command is {activity}. Try again when that has ended.")

    def _claim_path(self, uuid: str) -> Path:
        return _file_in(self._claims, uuid)

    def _path(self, entry: Entry) -> Path:
        return _file_in(self.folder, entry.uuid, entry.lever.value, *entry.found, suffix=".json")

    @contextmanager
    def _failing_to(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise JournalError(
                f"cannot {verb} the journal in {self.folder}: {error.strerror}. "
                "Check that directory's owner, permissions and free space."
            ) from error


@lru_cache(maxsize=256)  # Each file is looked for every second, and building its path costs more than that.
def _file_in(folder: Path, *fields: str | int, suffix: str = "") -> Path:
    return folder / ("@".join(quote(str(field), safe="") for field in fields) + suffix)


def _read(path: Path) -> Entry | None:
    contents = _Contents(FORMAT, None, None)
    try:
        contents = decode_versioned(path.read_bytes(), _Contents, FORMAT)
    except NewerFormat as error:
        raise JournalError(
            f"{path} has format {error.found}, and this dvfsd reads format {FORMAT}. "
            "Run `dvfsd restore` with the newer version that wrote it."
        ) from error
    except FileNotFoundError:
        return None  # The card's worker undid this entry after the folder was listed.
    except (OSError, Unreadable):
        pass  # The name is enough.
    if not _NAME.fullmatch(path.name):
        return None
    uuid, lever, *found = path.stem.split("@")
    entry = Entry(unquote(uuid), Lever(lever), tuple(map(int, found)))
    if all(_could_be_set(position, entry.lever) for position in (contents.applied, contents.pending)):
        return msgspec.structs.replace(entry, applied=contents.applied, pending=contents.pending)
    return entry


def _could_be_set(position: Position | None, lever: Lever) -> bool:
    """Whether dvfsd could have written this position.

    Any other position is damage, and must not make dvfsd's own setting pass for an administrator's.
    """
    return position is None or (
        len(position) == (1 if lever is Lever.POWER_LIMIT else 2) and min(position) > 0
    )
