"""Who may read what.

Anyone on the node may see the cards, their figures and the ids of their jobs, as `nvidia-smi` and /proc show
those too. Accounts, partitions, QOS, pods' names and servers' addresses are private. They are for root, the
daemon's own user and the members of GROUP.

Every file that can hold something private passes through `restrict`, and so does the socket on which the
group asks for the whole status. The public status and the metrics hold nothing private. The configuration is
out of the daemon's reach, so the systemd unit closes it in the same way before each start.
"""

import grp
import logging
import os
import stat
from contextlib import suppress
from pathlib import Path

GROUP = "dvfsd"

log = logging.getLogger(__name__)


def create_private(path: Path) -> Path:
    """Create the file if it is missing, with no moment in which another user could open it."""
    os.close(os.open(path, os.O_RDONLY | os.O_CREAT, 0o600))
    restrict(path)
    return path


def restrict(*paths: Path) -> None:
    """Close each file that exists to all but its owner and the group. A failure is only logged."""
    for path in paths:
        try:
            found = path.stat()
            mode = found.st_mode & stat.S_IRWXU
            if _give_to_group(path, found.st_gid):
                # Connecting to a socket takes the right to write to it.
                mode |= stat.S_IRGRP | (stat.S_IWGRP if stat.S_ISSOCK(found.st_mode) else 0)
            if mode != stat.S_IMODE(found.st_mode):
                path.chmod(mode)
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("cannot close %s to other users: %s", path, error.strerror)


def how_to_get_access() -> str:
    """What to tell a user who was refused something private."""
    advice = f"Use sudo, or join the group {GROUP} (`sudo usermod -aG {GROUP} $USER`) and log in again."
    if _group_id() is None:
        return f"{advice} That group has yet to be made: `sudo dvfsd install-service` does so."
    return advice


def _group_id() -> int | None:
    """The id of the group, or None where it is absent, as in a container."""
    with suppress(KeyError):
        return grp.getgrnam(GROUP).gr_gid
    return None


def _give_to_group(path: Path, present_id: int) -> bool:
    """Give a file to the group, and return whether it is now the group's.

    Only root does so. An ordinary user's files are that user's alone.
    """
    if os.geteuid() != 0 or (group_id := _group_id()) is None:
        return False
    try:
        if present_id != group_id:
            os.chown(path, -1, group_id)
    except OSError as error:
        log.warning("only root may read %s, as it cannot be given to the group %s: %s", path, GROUP, error)
        return False
    return True
