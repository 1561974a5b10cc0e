"""`dvfsd install-service` and `dvfsd uninstall-service`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from dvfsd.cli.common import ConfigOption
from dvfsd.cli.restore import restore
from dvfsd.config.load import load_config
from dvfsd.daemon import service
from dvfsd.errors import DvfsdError

RootOption = Annotated[
    Path | None,
    typer.Option(
        "--root", metavar="DIR", help="Only change files, under DIR: for a node image or a package."
    ),
]


def install_service(config: ConfigOption = None, root: RootOption = None) -> None:
    """Install, enable and (re)start the systemd service. An existing configuration is left as it is."""
    if root is None:
        _require_root("install-service")
        service.check_fit_for_root(service.own_code())
        if not service.systemd_is_running():
            raise DvfsdError("systemd is not running here. In an image or a chroot, add `--root /`.")
    state_dir = load_config(config).state_dir
    os.umask(0o022)  # Every user may read the configuration and the history.
    for file in service.write_files(root or Path("/"), config.absolute() if config else None, state_dir):
        print(f"Wrote {file}.")
    if root is None:
        service.systemctl("daemon-reload")
        service.systemctl("enable", service.UNIT)
        service.systemctl("restart", service.UNIT)
        print("dvfsd is running, and starts at boot. See `dvfsd status`.")
    else:
        print("Run `systemctl enable dvfsd` in that system to start it at boot.")


def uninstall_service(config: ConfigOption = None, root: RootOption = None) -> None:
    """Stop and remove the service, and restore the GPUs. The configuration and the history are kept."""
    unit_file = service.under(root or Path("/"), service.UNIT_FILE)
    if root is None:
        _require_root("uninstall-service")
    live = root is None and unit_file.exists() and service.systemd_is_running()
    if live:
        service.systemctl("disable", "--now", service.UNIT)
    if root is None:
        restore()  # If this fails the unit stays, so that there is still something to try again with.
    try:
        unit_file.unlink(missing_ok=True)
    except OSError as error:
        raise DvfsdError(f"cannot remove {unit_file}: {error.strerror}.") from error
    if live:
        service.systemctl("daemon-reload")
    print(
        "The service is removed. The configuration and the history are kept, and so are the scripts in "
        f"{service.SLURM_DIR}: take them out of slurm.conf before you delete them."
    )


def _require_root(command: str) -> None:
    if os.geteuid() != 0:
        raise DvfsdError(f"{command} needs root. Run it with sudo.")
