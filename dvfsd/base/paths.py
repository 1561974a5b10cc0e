"""Where dvfsd runs, and where its files live."""

import os
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from dvfsd.base.errors import DvfsdError

CONFIG_FILE = Path("/etc/dvfsd/config.yaml")
SYSTEM_RUNTIME_DIR = Path("/run/dvfsd")


def given_node_name() -> str:
    """The name of a simulated node, or of a container's node, whose host name would not tell it apart."""
    return os.fsencode(os.environ.get("DVFSD_NODE_NAME", "")).decode(errors="replace").strip()


def node_name() -> str:
    return given_node_name() or socket.gethostname()


def shipped(folder: str) -> Path:
    """A folder that ships with dvfsd: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "data" / folder
    return installed if installed.is_dir() else package.parent / folder


def runtime_dir(*, simulated: bool = False) -> Path:
    """The home of this process's journal, instance lock and socket.

    The journal records the GPU settings that must be undone. The configuration has no say in this path, so
    that a broken one cannot hide the journal.
    """
    if chosen := os.environ.get("DVFSD_RUNTIME_DIR"):
        return Path(chosen) / "simulated" if simulated else Path(chosen)
    if os.geteuid() == 0 and not simulated:
        return SYSTEM_RUNTIME_DIR
    base = Path(os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir())
    return base / f"dvfsd-{os.geteuid()}{'-simulated' if simulated else ''}"


def make_own_dir(path: Path) -> Path:
    """Create a directory that anyone may read, or check that an existing one is this user's."""
    try:
        for missing in reversed([each for each in (path, *path.parents) if not each.is_dir()]):
            with suppress(FileExistsError):
                missing.mkdir(mode=0o755)
                missing.chmod(0o755)  # A umask must not hide the status socket from other users.
        owner = path.lstat().st_uid
    except OSError as error:
        raise DvfsdError(
            f"cannot create {path}: {error.strerror}. Set DVFSD_RUNTIME_DIR to a directory you can write."
        ) from error
    if owner != os.geteuid():
        raise DvfsdError(f"{path} belongs to another user. Set DVFSD_RUNTIME_DIR to a directory of your own.")
    return path


def is_still(path: Path, opened: os.stat_result) -> bool:
    """Whether the path still names this file, which somebody may have deleted or replaced."""
    try:
        return os.path.samestat(path.lstat(), opened)
    except OSError:
        return False


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


def replace_file(path: Path, content: bytes, mode: int | None = None) -> Path:
    """Write a file in one step, so that no reader meets half of it. With no mode, the umask decides."""
    draft = draft_of(path)
    draft.write_bytes(content)
    if mode is not None:
        draft.chmod(mode)
    return draft.replace(path)
