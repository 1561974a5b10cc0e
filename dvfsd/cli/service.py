"""`dvfsd install-service` and `dvfsd uninstall-service`.

The service runs as root, so its code, configuration and state must be where no other user can change them.
"""

import os
from pathlib import Path
from typing import Annotated

import typer

from dvfsd.admin import install, places
from dvfsd.base.errors import DvfsdError
from dvfsd.base.paths import CONFIG_FILE
from dvfsd.cli.common import ConfigOption, UnreadConfigOption, warn
from dvfsd.cli.restore import restore

RootOption = Annotated[
    Path | None,
    typer.Option(
        "--root", metavar="DIR", help="Only change files, under DIR: for a node image or a package."
    ),
]


def install_service(config: ConfigOption = None, root: RootOption = None) -> None:
    """Install, enable and (re)start the systemd service. An existing configuration is left as it is.

    A package does that by itself. There, run this to move from an earlier installation, to name another
    configuration, or after moving state_dir or profile_dir.
    """
    if root is None:
        _require_root("install-service")
    config = config and config.absolute()
    settings = install.configuration(root or Path("/"), config)
    if root is None:
        install.check_fit_for_root([config] if config else [], f"Copy the configuration to {CONFIG_FILE}")
        install.check_fit_for_root([settings.state_dir], "Set state_dir to a place that only root can change")
        if problem := places.profile_dir_problem(settings):
            raise DvfsdError(problem)
        install.check_fit_for_root(install.own_code())
        warn(places.state_dir_warning(settings))
    os.umask(0o022)  # Every user must be able to enter the directories that this makes.
    for file in install.write_files(root or Path("/"), config, settings.state_dir, settings.profile_dir):
        print(f"Wrote {file}.")
    if install.is_packaged():
        # What an earlier installation wrote would hide the package's files of the same names.
        for file in install.remove_files(root or Path("/"), [install.UNIT_FILE, install.SYSUSERS_FILE]):
            print(f"Removed {file}.")
    if root:
        print("In that system, run `systemd-sysusers` to make the group, and `systemctl enable dvfsd`.")
        return
    install.create_group()
    # The link that started an earlier installation at boot leads to a unit that is now gone.
    install.systemctl("reenable" if install.is_packaged() else "enable", install.UNIT)
    if install.systemd_is_running():
        install.systemctl("daemon-reload")
        install.systemctl("restart", install.UNIT)
        print("dvfsd is running, and starts at boot. See `dvfsd status`.")
    else:
        print("dvfsd starts at boot. It was not started now, because systemd is not running here.")


def uninstall_service(config: UnreadConfigOption = None, root: RootOption = None) -> None:
    """Stop and remove the service, and restore the GPUs. The configuration and the history are kept."""
    installed = root is None and (install.UNIT_FILE.exists() or install.is_packaged())
    live = installed and install.systemd_is_running()
    if root is None:
        _require_root("uninstall-service")
        if live:
            install.systemctl("stop", install.UNIT)
        restore()  # If this fails the unit stays, so that there is still something to try again with.
    if installed:
        install.systemctl("disable", install.UNIT)
    install.remove_files(root or Path("/"), [install.UNIT_FILE, install.DROP_IN_FILE, install.SYSUSERS_FILE])
    if live:
        install.systemctl("daemon-reload")
    outcome = "is disabled, and its package is still installed" if install.is_packaged() else "is removed"
    print(
        f"The service {outcome}. The configuration and the history are kept, and so are the scripts in "
        f"{install.SLURM_DIR}: take them out of slurm.conf before you delete them."
    )


def _require_root(command: str) -> None:
    if os.geteuid() != 0:
        raise DvfsdError(f"{command} needs root. Run it with sudo.")
