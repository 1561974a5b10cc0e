"""Whether the configuration's directories suit the service, whose sandbox sees less than root does."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dvfsd.config.profiles import profile_files
from dvfsd.config.schema import Config

HIDDEN_BY_SANDBOX = (Path("/tmp"), Path("/var/tmp"))  # The unit's PrivateTmp hides these from the service.
MOUNTS = Path("/proc/self/mountinfo")
# The kernel's names, less any "fuse." before them.
NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "afs", "sshfs", "glusterfs", "ceph", "ceph-fuse", "juicefs"),
    *("lustre", "gpfs", "beegfs", "wekafs", "panfs", "pvfs2", "daos", "gfs2", "ocfs2"),
}


def profile_dir_problem(config: Config) -> str:
    folder = config.profile_dir
    if why := next(_closed_to_service(folder), ""):
        return f"the service cannot read profile_dir: {why}. Copy the profiles to {Config().profile_dir}."
    return ""


def state_dir_warning(config: Config) -> str:
    """A warning if state_dir is on a network file system, or else an empty string.

    It is no error, since a node without a disk may have a directory of its own on a server.
    """
    if (kind := _file_system(config.state_dir)).removeprefix("fuse.") not in NETWORK_FILE_SYSTEMS:
        return ""
    return (
        f"state_dir, {config.state_dir}, is on {kind}. Nodes that share it would mix their histories, and "
        "could corrupt them. Use a local disk, or a directory for each node."
    )


def path_and_ancestors(path: Path) -> list[Path]:
    """The path and every directory above it, both as written and with symbolic links resolved."""
    real = Path(os.path.realpath(path))
    return [path, real, *path.parents, *real.parents]


def _closed_to_service(folder: Path) -> Iterator[str]:
    """Each reason why the service could not read the folder or the profiles in it."""
    paths = [folder]
    with suppress(OSError):  # A folder that is not there yet can still be in the wrong place.
        paths += profile_files(folder)
    for path in paths:
        parts, real = path_and_ancestors(path), Path(os.path.realpath(path))
        yield from (f"its sandbox hides {part}" for part in parts if part in HIDDEN_BY_SANDBOX)
        for part in filter(os.path.exists, parts):
            # The path itself must be readable. A directory above it need only be searchable.
            needed = (os.R_OK if part in (path, real) else 0) | (os.X_OK if part.is_dir() else 0)
            if _rights_of_service(part.stat()) & needed != needed:
                yield f"it runs as root without the power to override permissions, and {part} is closed to it"


def _rights_of_service(status: os.stat_result) -> int:
    """The permission bits that apply to root when it cannot override them."""
    # A mode has three bits each for the owner, the group and others. Those that apply are shifted lowest.
    shift = 6 if status.st_uid == 0 else 3 if status.st_gid == 0 else 0
    return stat.S_IMODE(status.st_mode) >> shift


def _file_system(path: Path) -> str:
    """The type of the mount that the path is on, or would be on."""
    if not MOUNTS.exists():  # The chroot of a node image may have no /proc.
        return ""
    kinds = {}
    for line in os.fsdecode(MOUNTS.read_bytes()).splitlines():
        # The mount point is the fifth field, with \040 for a space. The type is the first field after " - ".
        mount, _, source = line.partition(" - ")
        kinds[mount.split(" ")[4].replace(r"\040", " ")] = source.split(" ")[0]
    real = Path(os.path.realpath(path))
    return next((kinds[str(part)] for part in (real, *real.parents) if str(part) in kinds), "")
