"""`dvfsd install-service` and `dvfsd uninstall-service`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from dvfsd.admin import install, places
from dvfsd.base.errors import DvfsdError
from dvfsd.base.paths import CONFIG_FILE
from dvfsd.cli.common import ConfigOption, warn
from dvfsd.cli.restore import restore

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
    config = config and config.absolute()
    settings = install.configuration(root or Path("/"), config)
    if root is None:
        install.check_fit_for_root([config] if config else [], f"Copy the configuration to {CONFIG_FILE}")
        install.check_fit_for_root([settings.state_dir], "Set state_dir to a place that only root can change")
        if problem := places.profile_dir_problem(settings):
            raise DvfsdError(problem)
        install.check_fit_for_root(install.own_code())
        warn(places.state_dir_warning(settings))
    os.umask(0o022)  # Every user may read the configuration.
    for file in install.write_files(root or Path("/"), config, settings.state_dir, settings.profile_dir):
        print(f"Wrote {file}.")
    if root:
        print("Run `systemctl enable dvfsd` in that system to start it at boot.")
        return
    install.systemctl("enable", install.UNIT)
    if install.systemd_is_running():
        install.systemctl("daemon-reload")
        install.systemctl("restart", install.UNIT)
        print("dvfsd is running, and starts at boot. See `dvfsd status`.")
    else:
        print("dvfsd starts at boot. It was not started now, because systemd is not running here.")


def uninstall_service(config: ConfigOption = None, root: RootOption = None) -> None:
    """Stop and remove the service, and restore the GPUs. The configuration and the history are kept."""
    unit_file = install.under(root or Path("/"), install.UNIT_FILE)
    installed = root is None and unit_file.exists()
    live = installed and install.systemd_is_running()
    if root is None:
        _require_root("uninstall-service")
        if live:
            install.systemctl("stop", install.UNIT)
        restore()  # If this fails the unit stays, so that there is still something to try again with.
    if installed:
        install.systemctl("disable", install.UNIT)
    try:
        unit_file.unlink(missing_ok=True)
    except OSError as error:
        raise DvfsdError(f"cannot remove {unit_file}: {error.strerror}.") from error
    if live:
        install.systemctl("daemon-reload")
    print(
        "The service is removed. The configuration and the history are kept, and so are the scripts in "
        f"{install.SLURM_DIR}: take them out of slurm.conf before you delete them."
    )


def _require_root(command: str) -> None:
    if os.geteuid() != 0:
        raise DvfsdError(f"{command} needs root. Run it with sudo.")
