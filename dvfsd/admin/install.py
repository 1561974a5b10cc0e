"""Installing dvfsd as a systemd service.

The .deb and the .rpm hold the files of systemd/ and slurm/. Any other installation gets the same files from
here, with its own command in them. What depends on the site's paths goes into a drop-in, for both kinds.
"""

import os
import re
import shlex
import stat
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

from dvfsd.admin.places import HIDDEN_BY_SANDBOX, path_and_ancestors
from dvfsd.base.errors import DvfsdError
from dvfsd.base.paths import CONFIG_FILE, replace_file, shipped
from dvfsd.config.load import DEFAULTS, load_config
from dvfsd.config.schema import Config

UNIT = "dvfsd.service"
UNIT_FILE = Path("/etc/systemd/system") / UNIT
DROP_IN_FILE = UNIT_FILE.with_name(f"{UNIT}.d") / "10-install-service.conf"
SYSUSERS_FILE = Path("/etc/sysusers.d/dvfsd.conf")
SLURM_DIR = CONFIG_FILE.parent / "slurm"
SLURM_SCRIPTS = ("prolog", "epilog")

PACKAGE_HOME = Path("/usr/lib/dvfsd")  # The virtual environment that the .deb and the .rpm hold.
PACKAGE_COMMAND = "/usr/bin/dvfsd"

_MAKE_WRITABLE = "Use sudo, and check that /etc and state_dir there are writable directories"
_BETTER_PLACE = "Install dvfsd from a package, or as root into /opt/dvfsd with a Python that root owns"


def is_packaged() -> bool:
    """Whether this very installation came from the .deb or the .rpm."""
    return Path(sys.prefix) == PACKAGE_HOME


def own_command() -> list[str]:
    """The command that runs this very installation.

    -I keeps the working directory and PYTHONPATH off root's import path.
    """
    return [PACKAGE_COMMAND] if is_packaged() else [sys.executable, "-I", "-m", "dvfsd"]


def own_code() -> list[Path]:
    """The places that this installation runs code from."""
    libraries = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
    return [Path(sys.executable), Path(__file__).parent, *libraries]


def check_fit_for_root(paths: Iterable[Path], fix: str = _BETTER_PLACE) -> None:
    """Refuse what the service could not see, or what another user could swap for their own."""
    for path in paths:
        for part in filter(Path.exists, path_and_ancestors(path)):
            status = part.stat()
            if part in HIDDEN_BY_SANDBOX:
                raise DvfsdError(f"the service's sandbox hides {part}, and so {path}. {fix}.")
            # The group's right to write is harmless only if the group is root's, whose id is 0.
            others_write = stat.S_IWOTH | (stat.S_IWGRP if status.st_gid else 0)
            if status.st_uid or status.st_mode & others_write:
                raise DvfsdError(
                    f"a user other than root can change {part}, which the service would trust as root. {fix}."
                )


def configuration(root: Path, config_file: Path | None) -> Config:
    """Load the given configuration, or else the one under `root`, or else the defaults.

    An image has a configuration of its own, whatever the machine that builds it has.
    """
    own = under(root, CONFIG_FILE)
    return load_config(config_file or own) if config_file or own.exists() else DEFAULTS


def render_unit(command: Sequence[str]) -> str:
    return _shipped_text(UNIT).replace(f"={PACKAGE_COMMAND} ", f"={_unit_command(command)} ")


def render_drop_in(
    command: Sequence[str], config_file: Path | None, state_dir: Path, profile_dir: Path
) -> str:
    """What the unit must know of where this site keeps dvfsd's files."""
    # The service starts after the mounts that may hold its files, but does not fail if one is absent.
    mounts = " ".join(_mount_units((Path(command[0]), config_file or CONFIG_FILE, state_dir, profile_dir)))
    lines = [
        "# `dvfsd install-service` rewrites this file. Put your own changes in `systemctl edit dvfsd`.",
        "[Unit]",
        f"Wants={mounts}",
        f"After={mounts}",
        "[Service]",
    ]
    # An empty assignment drops the unit's own value.
    if config_file:
        # Only arguments have variables expanded in them; the program's own path does not.
        argument = _unit_word(str(config_file).replace("$", "$$"))
        lines += ["ExecStart=", f"ExecStart={_unit_command(command)} run --config {argument}"]
    if state_dir != DEFAULTS.state_dir:
        # The leading "-" lets the service start even if the directory does not exist.
        lines += ["StateDirectory=", f"ReadWritePaths={_unit_word(f'-{state_dir}')}"]
    return "\n".join(lines) + "\n"


def render_slurm_script(name: str, command: Sequence[str], config_file: Path | None) -> str:
    """The shipped prolog or epilog, with this installation's command and configuration file put in."""
    text = (shipped("slurm") / name).read_text(encoding="utf-8")
    if config_file:
        # In the shipped scripts, dvfsd's arguments end where its input is redirected.
        text = text.replace(" </dev/null", f" --config {shlex.quote(str(config_file))} </dev/null")
    return text.replace(" dvfsd job ", f" {shlex.join(command)} job ")


def write_files(
    root: Path, config_file: Path | None, state_dir: Path, profile_dir: Path = DEFAULTS.profile_dir
) -> list[Path]:
    """Write the service's files and the Slurm scripts, and an example configuration unless there is one."""
    command = own_command()
    files = {DROP_IN_FILE: (render_drop_in(command, config_file, state_dir, profile_dir), 0o644)}
    if not is_packaged():
        files[UNIT_FILE] = (render_unit(command), 0o644)
        files[SYSUSERS_FILE] = (_shipped_text("dvfsd.sysusers"), 0o644)
    for name in SLURM_SCRIPTS:
        files[SLURM_DIR / name] = (render_slurm_script(name, command, config_file), 0o755)
    example = under(root, CONFIG_FILE)
    if not (config_file or example.exists() or example.is_symlink()):
        files[CONFIG_FILE] = (_shipped_text(CONFIG_FILE.name), 0o644)
    try:
        under(root, state_dir).mkdir(parents=True, exist_ok=True)
        return [_replace(under(root, path), text, mode) for path, (text, mode) in files.items()]
    except OSError as error:
        raise DvfsdError(f"cannot write under {root}: {error.strerror}. {_MAKE_WRITABLE}.") from error


def remove_files(root: Path, paths: Iterable[Path]) -> list[Path]:
    """Remove these files under `root`, and return those that were there."""
    present = [file for path in paths if (file := under(root, path)).exists()]
    for file in present:
        try:
            file.unlink()
            if file == under(root, DROP_IN_FILE) and not any(file.parent.iterdir()):
                file.parent.rmdir()
        except OSError as error:
            raise DvfsdError(f"cannot remove {file}: {error.strerror}.") from error
    return present


def create_group() -> None:
    _run_tool("systemd-sysusers", SYSUSERS_FILE.name)


def under(root: Path, path: Path) -> Path:
    return root / path.relative_to("/")


def systemd_is_running() -> bool:
    return Path("/run/systemd/system").is_dir()


def systemctl(*arguments: str) -> None:
    _run_tool("systemctl", *arguments, advice=" `journalctl -u dvfsd` has dvfsd's own messages.")


def _run_tool(*command: str, advice: str = "") -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise DvfsdError(
            f"there is no {command[0]} here. Without systemd, have your service manager run `dvfsd run`."
        ) from None
    if done.returncode:
        raise DvfsdError(f"`{' '.join(command)}` failed: {' '.join(done.stderr.split())}{advice}")


def _shipped_text(name: str) -> str:
    return (shipped("systemd") / name).read_text(encoding="utf-8")


def _mount_units(paths: Iterable[Path]) -> list[str]:
    """The mount unit of every directory at which these paths could be mounted.

    Each is named as by `systemd-escape --path`.
    """
    parts = (part for path in paths for part in path_and_ancestors(path))
    places = {os.fsencode(os.path.normpath(part)).strip(b"/") for part in parts}
    escaped = (
        re.sub(rb"^\.|[^\w:./]", lambda odd: rb"\x%02x" % odd[0][0], place) for place in places if place
    )
    return sorted(f"{name.decode().replace('/', '-')}.mount" for name in escaped)


def _unit_command(command: Sequence[str]) -> str:
    if set(command[0]) & set("\"'\\") or not command[0].isprintable():
        raise DvfsdError(f"systemd cannot run {command[0]!r}: it has a quote or backslash. {_BETTER_PLACE}.")
    return " ".join(map(_unit_word, command))


def _unit_word(word: str) -> str:
    """Escape one word for a systemd unit file, and quote it if it has special characters."""
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("%", "%%")
    return escaped if shlex.quote(word) == word else f'"{escaped}"'


def _replace(file: Path, text: str, mode: int) -> Path:
    """Write a file in one step.

    Slurm may run a script at any moment, and drains the node if only half of it is there.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    return replace_file(file, text.encode(), mode)
