"""`dvfsd reload`."""

from dvfsd.cli.common import UnreadConfigOption
from dvfsd.cli.status import SimulatedOption
from dvfsd.daemon.control.client import request
from dvfsd.daemon.control.protocol import Done, ReloadRequest


def reload(simulated: SimulatedOption = False, config: UnreadConfigOption = None) -> None:
    """Have the daemon read its own configuration file again. Fails if the daemon refuses it."""
    # With None for `simulated`, a real daemon is asked if one runs, and otherwise a simulated one.
    request(ReloadRequest(), Done, simulated=simulated or None)
    print("Reloaded the configuration and the profiles.")
