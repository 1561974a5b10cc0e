"""Checking that the file system which should hold a path has been mounted.

At boot, the daemon may start before a disk or a network share is mounted. The mount point is then an ordinary
empty directory, which must not be taken for the real one.
"""

import os
import re
from pathlib import Path

from dvfsd.base.errors import AbsentError

FSTAB = Path("/etc/fstab")


def require_mounted(path: Path) -> None:
    """Raise AbsentError if the path lies under a mount in /etc/fstab that has not come yet.

    Until its mount comes, a path looks empty, and the mount will cover whatever is written to it.
    """
    real = Path(os.path.realpath(path))
    for point in _mount_points():
        # No other mount point is touched, since a dead server's would hang.
        above = path.is_relative_to(point) or real.is_relative_to(point)
        # The kernel's list of mounts would not do: the service's sandbox mounts state_dir onto itself.
        if above and not os.path.ismount(os.path.realpath(point)):
            raise AbsentError(f"{path} is waiting for {point}. Mount that, or take it out of {FSTAB}.")


def _mount_points() -> list[str]:
    """The mount points in /etc/fstab, but for bind mounts, which `ismount` cannot always see."""
    try:
        lines = os.fsdecode(FSTAB.read_bytes()).splitlines()
    except OSError:
        return []
    # An entry's fields are the device, the mount point, the type and the options.
    entries = (line.split() for line in lines if not line.lstrip().startswith("#"))
    return [
        os.path.normpath(_unescaped(fields[1]))
        for fields in entries
        if len(fields) > 3 and fields[1].startswith("/") and not {"bind", "rbind"} & {*fields[3].split(",")}
    ]


def _unescaped(field: str) -> str:
    r"""Decode fstab's escapes, which are a backslash and three octal digits, such as \040 for a space."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)
