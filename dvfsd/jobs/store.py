"""What Slurm's prologs have announced, as files that outlive the daemon but not a reboot.

The prolog and epilog keep these files in the runtime directory themselves, so a choice made while the daemon
is down still counts.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from dvfsd.base import access, paths
from dvfsd.base.errors import DvfsdError
from dvfsd.base.versioned import Versioned, decode_versioned
from dvfsd.jobs.registry import MAX_JOBS
from dvfsd.jobs.slurm.announcement import Announcement

FORMAT = 1

log = logging.getLogger(__name__)


class _Stored(Versioned, frozen=True):
    job: Announcement


def save_announcement(announcement: Announcement) -> None:
    folder = paths.make_own_dir(paths.make_own_dir(paths.runtime_dir()) / "jobs")
    content = msgspec.json.encode(_Stored(FORMAT, announcement))
    file = _file(announcement.job_id)
    try:
        # `replace_file` writes into this draft and renames it, so the file is private from the start.
        access.create_private(paths.draft_of(file))
        paths.replace_file(file, content)
        files = list(folder.glob("*.json"))
        if len(files) > MAX_JOBS:
            min(files, key=os.path.getmtime).unlink()
    except OSError as error:
        raise DvfsdError(f"cannot note the job in {folder}: {error.strerror}.") from error


def is_current(announcement: Announcement) -> bool:
    """Whether the job's file still holds this announcement, which it does not once the epilog has begun."""
    return _load(_file(announcement.job_id)) == announcement


def take_announcement(job_id: str) -> Announcement | None:
    """Remove a job's file, and return what it said."""
    file = _file(job_id)
    announcement = _load(file)
    if announcement:
        with suppress(OSError):  # A read-only directory must not keep the job's end from the daemon.
            file.unlink()
    return announcement


def load_announcements() -> list[Announcement]:
    """Every saved announcement, oldest first. A file that cannot be used is logged and left as it is."""
    found = filter(None, map(_load, (paths.runtime_dir() / "jobs").glob("*.json")))
    return sorted(found, key=lambda announcement: announcement.announced_wall_s)


def restrict_job_files() -> None:
    """Make the announcements, and the prolog's and epilog's logs, private. Earlier releases did not."""
    directory = paths.runtime_dir()
    access.restrict(*directory.glob("jobs/*"), directory / "prolog.log", directory / "epilog.log")


def _file(job_id: str) -> Path:
    return paths.runtime_dir() / "jobs" / f"{job_id}.json"


def _load(file: Path) -> Announcement | None:
    try:
        if file.stat().st_uid != os.geteuid():
            raise ValueError("it belongs to another user")
        return decode_versioned(file.read_bytes(), _Stored, FORMAT).job
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        log.warning("ignoring %s, so that job gets the default settings: %s", file, error)
        return None
