"""The record of what must be undone: one small file for each card and lever.

A file's name holds all that an undo needs, so that damage to its contents cannot strand a card, nor cast
suspicion on a card that was never touched. Cards share no file, so their workers share no lock.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote

import msgspec

from dvfsd.actuator.lock import try_lock
from dvfsd.errors import DvfsdError
from dvfsd.paths import make_own_dir
from dvfsd.records import Lever
from dvfsd.versioned import NewerFormat, Unreadable, Versioned, decode_versioned

FORMAT = 1

# A lever's position: (lowest, highest) MHz for a lock, (memory, SM) MHz for application clocks, and
# (milliwatts,) for a power limit. No lock is ().
Position = tuple[int, ...]

_NAME = re.compile(r"[^@]+@(locked_clocks|application_clocks@\d+@\d+|power_limit@\d+)\.json")


class JournalError(DvfsdError):
    pass


class CardBusy(DvfsdError):
    pass


class Entry(msgspec.Struct, frozen=True):
    """One lever of one card. With neither `applied` nor `pending`, the file's contents were lost."""

    uuid: str
    lever: Lever
    found: Position
    applied: Position | None = None  # What the driver last accepted.
    pending: Position | None = None  # A write that may or may not have landed.


class _Contents(Versioned, frozen=True):
    applied: Position | None
    pending: Position | None


class Journal:
    def __init__(self, runtime_dir: Path) -> None:
        self.folder = runtime_dir / "journal"
        self._claims = runtime_dir / "claims"

    def entries(self) -> list[Entry]:
        with self._failing_to("read"):
            paths = sorted(self.folder.iterdir()) if self.folder.is_dir() else []
        return [entry for path in paths if path.suffix == ".json" and (entry := _read(path))]

    def write(self, entry: Entry) -> None:
        """Replace an entry atomically. There is no fsync, as no setting outlives a reboot."""
        with self._failing_to("write"):
            self.folder.mkdir(mode=0o755, exist_ok=True)
            path = self._path(entry)
            draft = path.with_suffix(".tmp")
            draft.write_bytes(msgspec.json.encode(_Contents(FORMAT, entry.applied, entry.pending)))
            draft.replace(path)

    def remove(self, entry: Entry) -> None:
        with self._failing_to("write"):
            self._path(entry).unlink(missing_ok=True)

    def claim(self, uuid: str) -> BinaryIO:
        """Take the sole right to change a card and its entries, until the result is closed."""
        # The runtime directory may be open to all, as a container's tmpfs is, so each folder is checked.
        for folder in (self.folder.parent, self.folder, self._claims):
            make_own_dir(folder)
        with self._failing_to("write"):
            claim = try_lock(self._claims / quote(uuid, safe=""))
        if claim is None:
            raise CardBusy(
                "another dvfsd command is changing this GPU, or a call to it has not returned. "
                "Try again when that has ended."
            )
        return claim

    def orphans(self) -> set[str]:
        """The cards with entries that no living actuator answers for."""
        return {uuid for uuid in {entry.uuid for entry in self.entries()} if not self._is_claimed(uuid)}

    def _is_claimed(self, uuid: str) -> bool:
        try:
            self.claim(uuid).close()
        except CardBusy:
            return True
        return False

    def _path(self, entry: Entry) -> Path:
        fields = [quote(entry.uuid, safe=""), entry.lever.value, *map(str, entry.found)]
        return self.folder / f"{'@'.join(fields)}.json"

    @contextmanager
    def _failing_to(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise JournalError(
                f"cannot {verb} the journal in {self.folder}: {error.strerror}. "
                "Check that directory's owner, permissions and free space."
            ) from error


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
        return None  # Its worker has just undone it.
    except (OSError, Unreadable):
        pass  # The name is enough.
    if not _NAME.fullmatch(path.name):
        return None
    uuid, lever, *found = path.stem.split("@")
    return Entry(unquote(uuid), Lever(lever), tuple(map(int, found)), contents.applied, contents.pending)
