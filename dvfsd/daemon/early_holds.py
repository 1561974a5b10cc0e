"""Holds that cannot apply yet, because their card has not answered or no daemon is running.

A hold is a demand that GPUs run at full speed. A command that finds no daemon leaves its holds in the runtime
directory, where the next daemon takes them up.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from dvfsd.base.errors import DvfsdError
from dvfsd.base.paths import make_own_dir
from dvfsd.engine.holds import Hold, load_holds, save_holds
from dvfsd.gpu.records import Card

LEFT_FOLDER = "left-holds"  # It has a folder for each command that found no daemon to ask.


def uuids_by_name(cards: Collection[Card]) -> dict[str, str]:
    """Map each name of a GPU, which is its index or its UUID in lower case, to its UUID."""
    return {name: card.uuid for card in cards for name in (str(card.index), card.uuid.casefold())}


def resolved(hold: Hold, cards: Collection[Card]) -> Hold:
    """The hold with its GPU named by UUID. Until that card has answered, it keeps the name as typed."""
    return replace(hold, uuid=uuids_by_name(cards).get((hold.uuid or "").casefold(), hold.uuid))


def leave_holds(directory: Path, holds: tuple[Hold, ...], now_s: float) -> None:
    """Leave this process's holds for the next daemon, and clear away those whose commands have ended."""
    folder = make_own_dir(make_own_dir(directory) / LEFT_FOLDER)
    for place, earlier in left_holds(directory).items():
        if all(hold.lapsed(now_s) for hold in earlier):
            shutil.rmtree(place, ignore_errors=True)
    save_holds(make_own_dir(folder / str(os.getpid())), holds)


def left_holds(directory: Path) -> dict[Path, tuple[Hold, ...]]:
    """The holds that commands have left, by folder. A folder that has no file yet is skipped."""
    found: dict[Path, tuple[Hold, ...]] = {}
    # A cheap test comes first, since the daemon calls this each second and the folder seldom exists.
    if not os.access(f"{directory}/{LEFT_FOLDER}", os.F_OK):
        return found
    folder = directory / LEFT_FOLDER
    with suppress(OSError):
        # The runtime directory may be open to all, and only the daemon's own user may hold a GPU.
        for place in sorted(folder.iterdir()) if folder.lstat().st_uid == os.geteuid() else ():
            with suppress(DvfsdError):
                if holds := load_holds(place):
                    found[place] = holds
    return found
