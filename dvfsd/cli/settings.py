"""The configuration for commands that any user may run."""

from pathlib import Path

from dvfsd.cli.common import warn
from dvfsd.config.load import DEFAULTS, PrivateConfigError, load_config
from dvfsd.config.schema import Config


def load_config_or_defaults(
    path: Path | None, defaults: Config = DEFAULTS, *, simulated: bool = False
) -> Config:
    """A user who may not read the node's configuration gets the defaults, and is told so.

    A simulation reads only a file that is named, since the node's own describes its real cards and service.
    """
    if simulated and path is None:
        return defaults
    try:
        return load_config(path, defaults)
    except PrivateConfigError as error:
        warn(f"using the default settings: {error}")
        return defaults
