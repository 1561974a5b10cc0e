"""Whether the configuration's directories suit the service, which sees less than the root who installs it."""

import os
from contextlib import suppress
from pathlib import Path

from dvfsd.config.profiles import profile_files
from dvfsd.config.schema import Config

HIDDEN_BY_SANDBOX = (Path("/tmp"), Path("/var/tmp"))  # By the unit's PrivateTmp.
MOUNTS = Path("/proc/self/mountinfo")
# The kernel's names, less any "fuse." before them.
NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "afs", "sshfs", "glusterfs", "ceph", "ceph-fuse", "juicefs"),
    *("lustre", "gpfs", "beegfs", "wekafs", "panfs", "pvfs2", "daos", "gfs2", "ocfs2"),
}


def profile_dir_problem(config: Config) -> str:
    """No permission stops the service from reading, so only what its sandbox hides is out of its reach."""
    paths = [config.profile_dir]
    with suppress(OSError):  # A folder that is not there yet can still be in the wrong place.
        paths += profile_files(config.profile_dir)
    if hidden := [part for path in paths for part in along(path) if part in HIDDEN_BY_SANDBOX]:
        return (
            f"the service cannot read profile_dir: its sandbox hides {hidden[0]}. "
            f"Copy the profiles to {Config().profile_dir}."
        )
    return ""


def state_dir_warning(config: Config) -> str:
    """Only a warning, since a node without a disk may have a directory of its own on a server."""
    if (kind := _file_system(config.state_dir)).removeprefix("fuse.") not in NETWORK_FILE_SYSTEMS:
        return ""
    return (
        f"state_dir, {config.state_dir}, is on {kind}. Nodes that share it would mix their histories, and "
        "could corrupt them. Use a local disk, or a directory for each node."
    )


def along(path: Path) -> list[Path]:
    """The path and each directory that leads to it, with its links followed and without."""
    real = Path(os.path.realpath(path))
    return [path, real, *path.parents, *real.parents]


def _file_system(path: Path) -> str:
    """The type of the mount that the path is on, or would be on."""
    kinds = {}
    for line in os.fsdecode(MOUNTS.read_bytes()).splitlines():
        mount, _, source = line.partition(" - ")
        kinds[mount.split(" ")[4].replace(r"\040", " ")] = source.split(" ")[0]
    real = Path(os.path.realpath(path))
    return next((kinds[str(part)] for part in (real, *real.parents) if str(part) in kinds), "")
